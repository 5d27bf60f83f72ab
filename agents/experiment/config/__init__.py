"""What is to be run: the options, the agent and env that they name, and the plan of the runs."""
