"""Which flags each command takes, what it prints and its exit code."""

import contextlib
import dataclasses
import inspect
import json
import logging
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from sparktrain._util.logging import log_to_standard_error
from sparktrain._util.version import __version__
from sparktrain.cli import commands
from sparktrain.cli.job import KINDS, JobConfig
from sparktrain.cli.paths import pin_to_disk
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError, DataError, SparkTrainError, StorageError
from sparktrain.files.options import say
from sparktrain.runtime.spark.end_reasons import translate
from sparktrain.storage.folder import without_nan
from sparktrain.storage.locations import redact

Command = Callable[[LazySpark, JobConfig], commands.Result]
FAILED, MISTAKE = 1, 2
_HELP = {field.name: field.metadata.get("help") for field in dataclasses.fields(JobConfig)}
_READING = "format columns encoding delimiter decimal date_order missing master"
# The fields of `JobConfig` that each command has flags for, beside --json and --verbose.
_FLAGS: dict[Command, str] = {
    commands.train: "data label out config task features ignore categorical numeric text "
    "loss quantiles epsilon variance_power offset group k "
    "case_sensitive weight time class_weight metric thresholds validation_fraction epochs "
    f"batch_size workers seed checkpoint initial tensorboard skip_unlabelled overwrite {_READING}",
    commands.evaluate: f"model data skip_unlabelled trust {_READING}",
    commands.importances: f"model data skip_unlabelled trust {_READING}",
    commands.predict: f"model data out contributions overwrite trust {_READING}",
    commands.export: "model out method overwrite trust",
    commands.doctor: "config master out checkpoint",
}
# The estimators' advice names their Params. Longer phrases come first.
_FLAG_WORDS = {
    "Leave it out of featuresCols": "Leave it out with --ignore",
    "Cast it to that type or, if they are codes,": "Give --numeric for numbers or, for codes,",
    "turn on caseSensitive": "give --case-sensitive",
    "use regression (NeuralRegressor)": "give --task regression",
    "give the command line ": "give ",
    "Pass overwrite=True, or another path": "Give --overwrite, or another --out",
    "without initial": "without --initial",
    "featuresCols": "--features",
    "categoricalCols": "--categorical",
    "textCols": "--text",
    "timeCol": "--time",
    "groupCol and labelCol": "--group and --label",
    "offsetCol": "--offset",
    "variancePower": "--variance-power",
    "caseSensitive": "--case-sensitive",
    "classWeight": "--class-weight",
}
# A quoted name or value is the user's own text, and is passed over.
_QUOTED = r"""(?<!\w)'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PHRASES = re.compile("|".join([_QUOTED, *map(re.escape, _FLAG_WORDS)]))
_ONLY_FOR_PIPELINES = "but Spark's evaluators"

app = typer.Typer(
    help="Train neural networks on tables, with Spark. Exit codes: 0 done, 1 failed, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _add(command: Command, names: str) -> None:
    def run(**flags: Any) -> None:
        _run(command, flags)

    parameters = list(map(_parameter, [*names.split(), "json", "verbose"]))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    app.command(command.__name__, help=command.__doc__)(run)


def _parameter(name: str) -> inspect.Parameter:
    """Describe a field as typer expects it. A list comes as text, with commas."""
    kind = KINDS[name] if KINDS[name] in (bool, int, float) else str
    if name in ("model", "data"):
        about = typer.Argument(help=_HELP[name])
    else:
        about = typer.Option(f"--{name.replace('_', '-')}", help=_HELP[name])
    default = inspect.Parameter.empty if name == "model" else None
    hint = Annotated[kind | None, about]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)


for _command, _names in _FLAGS.items():
    _add(_command, _names)


@app.command()
def submit_file() -> None:
    """Print the file for: spark-submit "$(sparktrain submit-file)" train ..."""
    print(Path(__file__).with_name("submit.py"))


@app.callback(invoke_without_command=True)
def _top(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"sparktrain {__version__}")


def main() -> None:
    app(prog_name="sparktrain")


def _run(command: Command, flags: dict[str, Any]) -> None:
    if flags["verbose"]:
        log_to_standard_error(logging.INFO)
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as resources:
            warnings.showwarning = _show_warning  # type: ignore[assignment]
            job = JobConfig.of(**flags)
            spark = LazySpark(job, resources)
            if spark.is_elsewhere:
                _ = spark.session  # which says what a path with no scheme means
                job = pin_to_disk(job)
            result = command(spark, job)
    except Exception as raised:
        if flags["verbose"]:
            raise
        message, code = _explain(translate(raised))
        say(f"error: {(message := redact(in_flag_words(message)))}")
        if flags["json"]:
            print(json.dumps({"error": message}))
        raise typer.Exit(code) from None
    result |= {name: redact(result[name]) for name in {"text", "out"} & result.keys()}
    text = result.pop("text")
    print(json.dumps(without_nan(result), default=str) if job.json else text)
    if result.get("problems"):
        raise typer.Exit(FAILED)


def _explain(error: BaseException) -> tuple[str, int]:
    if isinstance(error, SparkTrainError):
        mistake = isinstance(error, ConfigurationError | DataError | StorageError)
        return str(error), MISTAKE if mistake else FAILED
    if ours := re.search(r"(?m)^sparktrain\.errors\.DataError: (.+)", str(error)):  # in a task
        return ours[1], MISTAKE
    causes = re.findall(r"^(?:Caused by)?: [\w.$]+: (.+)", str(error), re.MULTILINE)
    first = (causes[-1:] or str(error).strip().splitlines() or [type(error).__name__])[0]
    mistake = type(error).__name__ in ("AnalysisException", "IllegalArgumentException")
    return first[:500] + " (--verbose shows more)" * (not mistake), MISTAKE if mistake else FAILED


def _show_warning(message: object, *_: object) -> None:
    if _ONLY_FOR_PIPELINES not in str(message):
        say(in_flag_words(str(message)))


def in_flag_words(message: str) -> str:
    return _PHRASES.sub(lambda found: _FLAG_WORDS.get(found[0], found[0]), message)
