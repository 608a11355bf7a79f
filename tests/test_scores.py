"""--best with the scores of a log, and which way a score is better."""

import json
from pathlib import Path

import pytest
from helpers import level, planned, refusal, save, series, weights

import emacli

LOSSES = [0.9, 0.3, 0.8, 0.2, 0.7]
ROWS = [{"epoch": epoch, "val_loss": loss} for epoch, loss in enumerate(LOSSES)]


def table(header, row, end="\n", losses=LOSSES, counters=range(99)):
    return end.join([header, *(row.format(n, loss) for n, loss in zip(counters, losses, strict=False))]) + end


def log(text):
    Path("log").write_bytes(text.encode() if isinstance(text, str) else text)
    return {"metrics": Path("log"), "metric": "val_loss"}


def saves(numbers, name="run/epoch_{}.pt"):
    series(list(numbers), name, list(numbers))


def best(text, count=2, **options):
    return [Path(input.path).stem for input in planned("run", best=count, **log(text), **options).inputs]


def question(**options):
    with pytest.raises(emacli.EmacliError) as error:
        planned("run", **options)
    return error.value


PLAIN = table("epoch,val_loss", "{},{}")


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + table("Epoch;Val Loss\r\n", "{};{}", "\r\n").replace(".", ","),
        table("epoch\tval_loss", "{}\t{}", "\r\n").encode("utf-16"),
        table("  epoch,   val_loss,  note", '  {},  {}, "été, 2"', "\r").encode("cp1252"),
        table("epoch,val_loss", '{},"{}"').replace(".", ","),
        "sep=;\nMy run;\n\n" + table("epoch;val_loss", "{};{}") + ";\n",
        table("epoch,val_loss,train_loss", "{0},,1.5\n{0}.0,{1},"),
        PLAIN.replace("3,0.2", "epoch,val_loss\n3,0.2").replace("0.9", "nan"),
        json.dumps(ROWS, indent=2).encode("utf-16"),
        json.dumps({"log_history": ROWS, "epoch": 4}),
        json.dumps({"epoch": [0, 1, 2, 3, 4], "val_loss": LOSSES, "lr": [0.1]}),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS)),
    ],
    ids=lambda _: "",
)
def test_a_log_as_it_is_saved(text):
    saves(range(5))
    assert best(text) == ["epoch_1", "epoch_3"]


def test_the_report_has_the_logs_scores(cli):
    saves(range(5), "run/epoch_{}_val_loss=0.5.pt")
    log(PLAIN)
    result = cli("average", "run", "--best", 2, "--metric", "val_loss", "--metrics", "log", "-o", "a.pt", "--json").json
    assert [input["metric"] for input in result["inputs"]] == [0.3, 0.2]


@pytest.mark.parametrize(
    ("saved", "logged", "expected"),
    [
        (range(1, 6), range(5), [2, 4]),
        (range(5), range(1, 6), [1, 3]),
        (range(1, 6), range(1, 6), [2, 4]),
        (range(2, 5), range(5), [3, 4]),
        ([4, 9, 14, 19, 24], range(5, 30, 5), [9, 19]),
    ],
)
def test_either_may_count_from_0_or_1(saved, logged, expected):
    saves(saved)
    assert best(table("epoch,val_loss", "{},{}", counters=logged)) == [f"epoch_{n}" for n in expected]


def test_a_doubtful_shift_is_a_question_only_if_it_matters():
    saves([1, 2, 3])
    error = question(best=1, **log(PLAIN))
    assert "count from 0 or 1" in str(error)
    assert [level(change.inputs, **change.options) for change in error.changes] == [3, 2]
    assert best(table("epoch,val_loss", "{},{}", losses=[5, 4, 3, 2, 1]), 1) == ["epoch_3"]


def test_rows_that_repeat_are_a_question():
    saves(range(5))
    error = question(best=1, **log(PLAIN + "3,0.95\n"))
    assert [change.inputs for change in error.changes] == [["run/epoch_1.pt"], ["run/epoch_3.pt"]]
    assert best(PLAIN + "2,0.85\n") == ["epoch_1", "epoch_3"]


def test_lightnings_log_is_sparse_and_a_step_behind():
    saves([200, 400, 500], "run/step={}.ckpt")
    text = table("step,train_loss,val_loss", "{0},1.5,\n{0},,{1}", counters=range(99, 500, 100))
    assert best(text) == ["step=200", "step=400"]


def test_steps_with_thousands_separators():
    saves(range(500, 3000, 500), "run/step_{}.pt")
    text = table("trainer/global_step;val_loss", "{:,};{}", counters=range(500, 3000, 500))
    assert best(text) == ["step_1000", "step_2000"]


def test_a_log_that_counts_micro_batches_is_matched_by_epoch():
    for epoch in range(5):
        save(f"run/epoch_{epoch}.pt", {"model": weights(epoch), "step": 100 * epoch + 100, "epoch": epoch})
    rows = [{"step": 100 * n + 100, "epoch": n // 4, "val_loss": LOSSES[n // 4]} for n in range(20)]
    assert best(json.dumps(rows)) == ["epoch_1", "epoch_3"]


def test_an_epochs_score_is_not_that_of_a_save_within_it():
    for epoch in range(5):
        save(f"run/epoch={epoch}-step={100 * epoch + 50}.pt", weights(epoch))
    rows = [row | {"step": 100 * row["epoch"] + 99} for row in ROWS]
    assert "They are at step 99, 199" in refusal("run", best=1, **log(json.dumps(rows)))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "not a CSV, JSON or JSON-lines log"),
        (b"PK\3\4\0\0\xff", "not a CSV"),
        ("epoch,loss\n0,1\n", "no column 'val_loss'. Its columns are epoch, loss"),
        ("epoch,val_loss\n", "no rows"),
        ("val_loss\n1\n", "no column for the step or the epoch"),
        ("epoch,val_loss,val_loss\n0,1,2\n", "several columns"),
        ("epoch,val_loss\n0,0,5\n", "line 2 has 3 cells"),
        ("epoch,val_loss\n0,tensor(0.5)\n", "line 2 has 'tensor(0.5)' for val_loss"),
        ("epoch;val_loss\n0;987\n1;1,234\n", "decimals or thousands"),
        ("epoch,val_loss\n70,1\n", "none of its rows"),
        ('{"epoch": 0, "val_loss": 1}\n{"epoch', "not valid JSON"),
    ],
)
def test_a_bad_log(text, words):
    saves(range(5))
    assert words in refusal("run", best=1, **log(text))


def test_a_log_must_exist_and_have_a_use():
    saves(range(5))
    assert "no such file" in refusal("run", best=1, metric="loss", metrics="absent.csv")
    assert "--best" in refusal("run", metrics="log")


def test_a_loss_that_is_always_negative_needs_a_direction():
    for epoch, loss in enumerate(LOSSES):
        save(f"run/model_{epoch}_val_loss={-loss}.pt", weights(epoch))
    options = {"best": 1, "metric": "val_loss"}
    assert [level("run", **options, **change.options) for change in question(**options).changes] == [0, 3]
    save("run/model_5_val_loss=0.1.pt", weights(5))
    assert level("run", **options) == 0
