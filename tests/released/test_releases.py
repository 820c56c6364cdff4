"""The comparison on which the other tests rely."""

import pytest

from .releases import lost_fields

OLD = {"version": 1, "step": 7, "hosts": [{"state": "running", "rate": 1.5}]}


def test_added_fields_and_other_measurements_lose_nothing():
    new = {"version": 1, "step": 7, "added": 0, "hosts": [{"state": "running", "rate": 2.5, "added": 0}]}
    assert lost_fields(new, OLD, {"rate"}) == []


@pytest.mark.parametrize(
    "change",
    [
        {"step": 8},
        {"step": 7.0},
        {"step": None},
        {"hosts": []},
        {"hosts": [{"state": "running"}]},
        {"hosts": [{"state": "running", "rate": "1.5"}]},
    ],
)
def test_a_changed_or_missing_field_is_noticed(change):
    assert len(lost_fields({**OLD, **change}, OLD, {"rate"})) == 1


def test_another_version_is_noticed_where_only_types_count():
    assert lost_fields({**OLD, "version": 2, "step": 8}, OLD) == ["/version: 1 became 2"]
