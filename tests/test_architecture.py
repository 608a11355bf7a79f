import ast

from helpers import ROOT, python, save, series, weights

# Each module imports only from those before it. docs/architecture.md shows the same order.
ORDER = [
    *("version", "base", "storage", "tensors", "profiles", "formats", "settings", "manifest", "recognise"),
    *(
        "posthoc",
        "outputs",
        "inputs",
        "plan",
        "engine",
        "report",
        "pipeline",
        "loading",
        "averaging",
        "extracting",
        "inspecting",
        "tuning",
        "watching",
    ),
    *("recording", "callbacks", "cli"),
]
# Nothing between the manifest and the commands may look at how it was made.
GUESSING = {"recognise", "posthoc", "outputs", "inputs"}
WITHOUT_GUESSING = {"plan", "engine", "report", "pipeline"}
CONFINED = {
    "torch": {
        *("settings/options.py", "formats/live.py", "formats/live_output.py", "pipeline/live.py"),
        *(f"engine/{name}.py" for name in ("filling", "launcher", "ranks", "rendezvous", "sinks/live")),
        *(f"engine/gpu/{name}.py" for name in ("cuda", "kernel", "launch", "resident")),
        *(f"recording/{name}.py" for name in ("frozen", "recorder", "sampler", "share", "sums", "writing")),
    },
    "triton": {"engine/gpu/program.py"},
    "fsspec": {"storage/drivers.py", "storage/web.py"},
    "huggingface_hub": {"storage/hub.py"},
    "requests": {"storage/web.py"},
    "llvmlite": {"engine/cpu/builder.py", "engine/cpu/sums.py"},
}


def imports():
    for path in (ROOT / "emacli").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    module = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                    yield path.relative_to(ROOT / "emacli").as_posix(), module.split(".")


def test_imports_run_one_way():
    for file, (package, *inner) in imports():
        own = file.partition("/")[0].removesuffix(".py")
        if package == "emacli" and inner and not own.startswith("__"):
            assert ORDER.index(inner[0]) <= ORDER.index(own), f"{file} imports {inner[0]}"
            assert inner[0] not in GUESSING or own not in WITHOUT_GUESSING, f"{file} imports {inner[0]}"
        assert file in CONFINED.get(package, {file}) and (package not in ("click", "rich") or own == "cli"), file


LOADED = """
import sys
from emacli.cli.main import main
try:
    main()
except SystemExit as stop:
    print(stop.code, *{name.partition(".")[0] for name in sys.modules})
"""


def test_the_cpu_path_loads_no_torch():
    series([1, 2])
    save("both.pt", {"model": weights(1), "ema": weights(2)})
    for command in (
        "--help",
        "average run --decay 0.99 --copy *bias --keys plain -o a.pt",
        "extract-ema both.pt -o b.pt",
        "inspect both.pt",
    ):
        code, *loaded = python(LOADED, *command.split()).stdout.splitlines()[-1].split()
        assert code == "0" and not {"torch", "fsspec", "requests", "jinja2", "rich"} & set(loaded), command
    assert "numpy" not in loaded
