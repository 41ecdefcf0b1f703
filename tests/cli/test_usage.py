import csv
from decimal import Decimal

import pytest

import tercet
from tercet.cli.config import load_config
from tercet.cli.usage import _csv


def test_usage_is_a_table_or_csv_or_json(cli):
    cli("run", "hello", "--model", "demo")
    assert cli("usage").out.splitlines()[-1].split()[:2] == ["Total", "1"]
    [row] = csv.DictReader(cli("usage", "--csv").out.splitlines())
    assert (row["owner"], row["model"], row["steps"]) == ("", "demo", "1")
    assert cli("usage", "--json", "--owner", "nobody").out == '{"usage":[]}\n'
    assert "such as 2026-01-31" in cli("usage", "--since", "01/02/2027").refusal


@pytest.mark.parametrize("owner", ["=1+1", " +1", "-1", "@A1", "\t=1", "'quoted"])
def test_a_cell_stays_text(owner):
    used = {"day": "2027-01-01", "steps": 1, "usage": tercet.Usage(), "cost": Decimal("1e-7")}
    [row] = csv.DictReader(_csv([tercet.DailyUsage(owner=owner, model='a,"b"', **used)]).splitlines())
    assert (row["owner"], row["model"], row["cost"]) == (f"'{owner}", 'a,"b"', "0.0000001")


def test_the_configuration_file_limits_every_owner(tmp_path):
    (path := tmp_path / "tercet.toml").write_text('[owner_limits]\nbudget = { cost = 2.5 }\nper = "day"\n')
    assert load_config(path).owner_limits == tercet.OwnerLimits(budget=tercet.Budget(cost="2.5"), per="day")
    path.write_text("[owner_limits]\nprompts_per_min = 3\n")
    with pytest.raises(tercet.InvalidParams, match="did you mean 'prompts_per_minute'"):
        load_config(path)
