"""Sends each run's metrics to MLflow while all of them train. Needs `pip install mlflow`.

Any tracker works the same way: open one of its runs for each new `record.run`, and log to that.
"""

from mlflow import MlflowClient

from shoal.agents import experiment

client = MlflowClient()
project = client.get_experiment_by_name("shoal")
project_id = project.experiment_id if project else client.create_experiment("shoal")
ids: dict[int, str] = {}


def log(records: list[experiment.Record]) -> None:
    for record in records:
        if record.run not in ids:
            ids[record.run] = client.create_run(project_id).info.run_id
            for name, value in (record.settings | {"seed": record.seed}).items():
                client.log_param(ids[record.run], name, value)
        for name, value in record.metrics.items():
            client.log_metric(ids[record.run], name, value, step=record.step)


experiment.train("ppo", "toy:match", steps=10_000, seeds=2, callback=log)
for run_id in ids.values():
    client.set_terminated(run_id)
    print("MLflow has an evaluation return of", client.get_run(run_id).data.metrics["eval_return"])
