import random
import re
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from torchvfa import Transitions

COLUMNS = {"state": ["level", "shift", "open"], "action": "valve", "reward": "margin"}
COLUMNS |= {"episode": "run", "time": "stamp", "terminated": "failed"}
HEADER = "run,stamp,level,shift,open,valve,margin,failed"
LINES = [  # one run fails and one is cut, across the end of a month
    "a,2024-01-30,1.5,day,true,fill,-1.25,0",
    "a,2024-01-31,2.5,night,false,drain,-2.25,0",
    "a,2024-02-01,3.5,day,true,fill,1200.5,1",
    "b,2024-01-31,4.5,day,true,drain,-4.25,0",
    "b,2024-02-01,5.5,night,true,fill,-5.25,0",
    "b,2024-02-02,6.5,day,false,drain,-6.25,0",
]
CLEAN = "\n".join([HEADER, *LINES]) + "\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, name="log.csv", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return Transitions.load(tmp_path / name, **COLUMNS | options)

    return write_and_read


def check_clean(data):
    assert data.state[:, 0].tolist() == [1.5, 2.5, 3.5, 4.5, 5.5]
    assert data.next_state[~data.terminated].tolist() == [
        [2.5, 0, 1, 0],
        [3.5, 1, 0, 1],
        [5.5, 0, 1, 1],
        [6.5, 1, 0, 0],
    ]
    assert [data.spaces.decode(index) for index in data.action.tolist()] == ["fill", "drain", "fill", "drain", "fill"]
    assert data.reward.tolist() == [-1.25, -2.25, 1200.5, -4.25, -5.25]
    assert data.terminated.tolist() == [False, False, True, False, False]
    assert data.continues.tolist() == [True, True, False, True, False]
    assert data.spaces.state_names == ["level", "shift=day", "shift=night", "open"]


def dated(form):
    days = {day: pd.Timestamp(day).strftime(form) for day in {line.split(",")[1] for line in LINES}}
    rows = [[run, f'"{days[day]}"', *rest] for run, day, *rest in (line.split(",") for line in reversed(LINES))]
    return "\n".join([HEADER, *map(",".join, rows)])


SAVED = {
    "clean": CLEAN,
    "shuffled": "\n".join([HEADER, *random.Random(0).sample(LINES, 6)]),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands": CLEAN.replace("1200.5", '"$1,200.50"').replace("-4.25", "(4.25)"),
    "a title": "Plant 7, level and margin\n\n" + CLEAN,
    "empty rows": CLEAN.replace("\nb", "\n\n,,,,,,,\nb"),
    "spaces and case": CLEAN.replace(",", " , ").replace("level", "Level").replace("drain", "Drain", 1),
    "a separator at the end": CLEAN.replace("\n", ",\n"),
    "a repeated row": CLEAN + LINES[1],
    "wide letters and a trailing minus": CLEAN.replace("fill", "ｆｉｌｌ", 1).replace("-4.25", "4.25-"),
    "padding with NUL": CLEAN.replace("fill", "fill\0", 1),
    "yes and no": CLEAN.replace("true", "Yes").replace("false", "No"),
    **{form: dated(form) for form in ("%d/%m/%Y", "%m/%d/%y %I:%M %p", "%b %d, %Y", "%d %B %Y", "%d.%m.%Y %H:%M")},
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them_give_the_clean_result(form, read):
    check_clean(read(SAVED[form]))


def test_frames_and_parquet_give_the_same(read, tmp_path):
    data = read(SAVED["shuffled"], name="log [1].csv")
    assert data.origin == "5 transitions from 6 rows. Left out: 1 last of an episode, so only a successor."
    path = tmp_path / "log [1].csv"
    typed = pd.read_csv(path, parse_dates=["stamp"], dtype={"shift": "category", "level": "Float64"})
    zoned = typed.assign(stamp=typed.stamp.dt.tz_localize("Europe/Oslo"))
    polars = pl.read_csv(path.read_bytes(), try_parse_dates=True)
    for frame in (typed, zoned, pd.read_csv(path, dtype=str), polars):
        check_clean(Transitions.from_frame(frame, **COLUMNS))
    polars.with_columns(pl.col("stamp").cast(pl.Datetime("us", "UTC"))).write_parquet(tmp_path / "log.parquet")
    check_clean(Transitions.load(tmp_path / "log.parquet", **COLUMNS))
    data.save(tmp_path / "log.npz")
    check_clean(Transitions.load(tmp_path / "log.npz"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("level", "levl"), "no column 'level'.*Is it 'levl'"),
        (CLEAN.replace("shift", "level"), "2 columns named 'level'"),
        ("Title\n" + CLEAN.replace("\nb", "\n\nb").replace("5.5", "high"), "'level', line 9, holds 'high'"),
        (CLEAN.replace("5.5", "inf"), "'level', line 6.*finite"),
        (CLEAN.replace("5.5", "5,5"), "line 6 has more cells"),
        (CLEAN.replace("b,2024-02-02", "b,2024-02-01"), "'stamp', line 7.*so does line 6"),
        (CLEAN.replace("2024-02-02", "soon"), "'stamp', line 7, holds 'soon'"),
        (CLEAN.replace("b,2024-02-01", ",2024-02-01"), "'run', line 6, is empty"),
        (CLEAN.replace("-5.25,0", "-5.25,"), "'failed', line 6, is empty"),
        (CLEAN.replace("fill,1200", ",1200"), "line 4.*a reward but no action"),
        (dated("%d/%m/%Y").replace("30/01", "11/01").replace("31/01", "12/01"), "the day or the month may come first"),
        (CLEAN.replace("day", "día").encode("cp1252"), "not UTF-8"),
        (re.sub("drain|fill|hold", "", CLEAN), "Column 'valve' is empty in every row"),
        (HEADER, "no rows"),
        ("", "empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, message, read):
    with pytest.raises(ValueError, match=f"log.csv.*{message}"):
        read(text)


def small(**columns):
    frame = {"x": [0.0, 1, 2, 3, 4, 5], "a": [0, 1] * 3, "r": [1.0] * 6} | columns
    return Transitions.from_frame(
        frame, state="x", action="a", reward="r", **{role: role for role in columns if len(role) > 1}
    )


def test_a_mark_that_could_be_either_needs_the_option():
    frame = {"x": ["1,234", "2,500"], "a": [0, 1], "r": [0, 0]}
    with pytest.raises(ValueError, match="'x', row 0.*decimal"):
        Transitions.from_frame(frame, state="x", action="a", reward="r")
    assert Transitions.from_frame(frame, state="x", action="a", reward="r", decimal=",").state.item() == 1.234


def test_a_missing_cell_costs_its_transitions_and_joins_no_others():
    with pytest.warns(UserWarning, match="1 with a missing cell; 1 before a missing state.*row 2"):
        assert small(x=[0, 1, None, 3, 4, 5]).next_state[:, 0].tolist() == [1, 4, 5]
    with pytest.warns(UserWarning, match="1 with a missing cell"):
        assert small(r=["1", "1", "NA", "1", "1", ""]).next_state[:, 0].tolist() == [1, 2, 4, 5]


def test_a_missing_row_of_a_regular_log_is_not_bridged():
    clock = np.delete(np.arange(50), 20)
    data = small(x=clock, a=0 * clock, r=0 * clock, time=clock)
    assert (data.next_state - data.state).unique().tolist() == [1]
    assert len(data) == 47


def test_a_terminal_row_with_no_action_ends_the_step_before():
    data = small(a=[0, 1, None, 0, 1, 0], r=[1, 2, None, 3, 4, 5], terminated=[0, 0, 1, 0, 0, 0])
    assert (data.terminated.tolist(), data.episode.tolist()) == ([False, True, False, False], [0, 0, 1, 1])


def test_long_ids_stay_apart():
    assert len(small(episode=[str(2**60 + row % 2) for row in range(6)])) == 4


@pytest.mark.parametrize("actions", [[-0.5, 1.0], [10, 200], [False, True], ["no", "yes"], ["None", "some"]])
def test_actions_come_back_as_they_were_logged(actions):
    labels = small(a=actions * 3).spaces.action_labels
    assert [(label, type(label)) for label in labels] == [(action, type(action)) for action in actions]


def test_measured_actions_make_a_box_and_measured_text_no_category():
    values = np.linspace(0, 2, 201)
    data = small(x=values, a=values, r=values)
    assert data.spaces.actions.is_box
    assert data.action_vector[:, 0].tolist() == values[:-1].tolist()
    narrower = small(x=values, a=values / 2, r=values).matched(data.spaces)
    assert np.abs(narrower.action.numpy() / 20 * values[-2] - values[:-1] / 2).max() < 0.05
    with pytest.raises(ValueError, match="'x'.*no category"):
        small(x=[f"{value:.1f} kg" for value in values], a=values, r=values)


def test_a_missing_extra_names_the_install_command(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(ImportError, match=r"torchvfa\[tables\]"):
        read(CLEAN)
