import pytest

from shoal.agents.experiment.studies import api


@pytest.fixture
def no_page(monkeypatch):
    """Drawing a report takes longer than training these studies does."""
    monkeypatch.setattr(api, "_write_report", lambda *_: None)
