"""The commands' flags, their output and their exit codes."""

import contextlib
import json
import logging
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from sparktrain._util.logging import log_to_standard_error
from sparktrain._util.version import __version__
from sparktrain.cli import scoring
from sparktrain.cli.job import FORMATS, JobConfig
from sparktrain.cli.notices import in_flag_words, say, show_warning
from sparktrain.cli.session import LazySpark
from sparktrain.errors import ConfigurationError, DataError, SparkTrainError, StorageError
from sparktrain.model import load
from sparktrain.runtime.spark.end_reasons import translate
from sparktrain.storage.folder import Folder, without_nan
from sparktrain.storage.locations import local_path, redacted

FAILED, MISTAKE = 1, 2

app = typer.Typer(
    help="Train neural networks on tables, with Spark. Exit codes: 0 done, 1 failed, 2 bad input.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
Text = str | None
Count = int | None
Data = Annotated[Text, Argument(help="A file, a folder or a catalog table.")]
ModelPath = Annotated[str, Argument(help="A saved model's folder.")]
Config = Annotated[Path | None, Option(help="A TOML job file. Flags override it.")]
Format = Annotated[Text, Option(help=f"{', '.join(FORMATS)}. By default, by the name.")]
Columns = Annotated[Text, Option(help="Names for a file with no header: a,b,c.")]
Encoding = Annotated[Text, Option(help="Of a text file, if not UTF-8.")]
Delimiter = Annotated[Text, Option(help="By default, whichever of , ; tab | space fits.")]
Decimal = Annotated[Text, Option(help="The decimal mark, where it can't be told: . or ,")]
DateOrder = Annotated[Text, Option(help="dmy or mdy, where it can't be told.")]
Missing = Annotated[Text, Option(help="More words for a missing value: unknown,-999.")]
Master = Annotated[Text, Option(help="Spark's master, or sc://host for Spark Connect.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace our earlier output at --out.")]
SkipUnlabelled = Annotated[bool, Option("--skip-unlabelled", help="Leave out rows with no label.")]
CaseSensitive = Annotated[bool, Option("--case-sensitive", help="Keep Aa and aa apart.")]
Trust = Annotated[bool, Option("--trust", help="Run the code that the model's author saved in it.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object on standard output.")]
Verbose = Annotated[bool, Option("--verbose", help="Show Spark's log and ours, and stack traces.")]
_NOT_OF_THE_JOB = ("config", "model", "method", "trust", "as_json", "verbose")


@app.command()
def train(
    data: Data = None,
    label: Annotated[Text, Option(help="The column to learn.")] = None,
    out: Annotated[Text, Option(help="The folder to save the model in.")] = None,
    config: Config = None,
    task: Annotated[Text, Option(help="classification or regression.")] = None,
    features: Annotated[Text, Option(help="The columns to learn from. By default, all.")] = None,
    ignore: Annotated[Text, Option(help="Columns to leave out.")] = None,
    categorical: Annotated[Text, Option(help="Columns of ids that look like numbers.")] = None,
    numeric: Annotated[Text, Option(help="Columns of amounts that look like codes.")] = None,
    text: Annotated[Text, Option(help="Columns of free text, to learn from the words.")] = None,
    case_sensitive: CaseSensitive = False,
    weight: Annotated[Text, Option(help="A column of row weights.")] = None,
    class_weight: Annotated[Text, Option(help="balanced, or by label: yes=5,no=1.")] = None,
    metric: Annotated[Text, Option(help="What picks the best epoch: roc_auc, mae, ...")] = None,
    thresholds: Annotated[Text, Option(help="One for each class, in order: 0.8,0.2.")] = None,
    validation_fraction: Annotated[float | None, Option(help="The share held out.")] = None,
    epochs: Annotated[Count, Option(help="The most passes over the rows.")] = None,
    batch_size: Annotated[Count, Option(help="The rows of one step.")] = None,
    workers: Annotated[Count, Option(help="By default, by the data and the cluster.")] = None,
    seed: Annotated[Count, Option(help="The same seed gives the same model.")] = None,
    checkpoint: Annotated[Text, Option(help="A folder to checkpoint to and resume from.")] = None,
    initial: Annotated[Text, Option(help="A saved model to go on from.")] = None,
    tensorboard: Annotated[Text, Option(help="A folder for TensorBoard's curves.")] = None,
    skip_unlabelled: SkipUnlabelled = False,
    overwrite: Overwrite = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    missing: Missing = None,
    master: Master = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Learn one column of a table from the others."""
    with _reported(flags := dict(locals())) as (job, result):
        job.require(data="the data's path", **{} if job.initial else {"label": "--label"})
        job.require(out="--out")
        with _spark(job, flags) as spark:
            start = load(job.initial) if job.initial else None
            folder = Folder(job.out)
            if not (job.overwrite or folder.is_free()):
                raise StorageError(f"{job.out} is not empty. Give --overwrite, or another --out.")
            folder.check_writable()
            from sparktrain.cli import training  # and with it pyspark, which is slow to import

            result |= training.train(spark, job, start, progress=not as_json)


@app.command()
def evaluate(
    model: ModelPath,
    data: Data = None,
    skip_unlabelled: SkipUnlabelled = False,
    trust: Trust = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    missing: Missing = None,
    master: Master = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score a model on rows that have labels."""
    with _reported(flags := dict(locals())) as (job, result):
        job.require(data="the data's path")
        with _spark(job, flags) as spark:
            result |= scoring.evaluate(spark, job, load(model, trust=trust))


@app.command()
def importances(
    model: ModelPath,
    data: Data = None,
    skip_unlabelled: SkipUnlabelled = False,
    trust: Trust = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    missing: Missing = None,
    master: Master = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """List the columns by how much the loss rises when each is shuffled."""
    with _reported(flags := dict(locals())) as (job, result):
        job.require(data="the data's path")
        with _spark(job, flags) as spark:
            result |= scoring.importances(spark, job, load(model, trust=trust))


@app.command()
def predict(
    model: ModelPath,
    data: Data = None,
    out: Annotated[Text, Option(help="A folder. A name such as x.parquet sets the format.")] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
    format: Format = None,
    columns: Columns = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    date_order: DateOrder = None,
    missing: Missing = None,
    master: Master = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write a table's rows with their predictions."""
    with _reported(flags := dict(locals())) as (job, result):
        job.require(data="the data's path", out="--out")
        _refuse_own_input(job.out, job.data, model)
        with _spark(job, flags) as spark:
            result |= scoring.predict(spark, job, load(model, trust=trust))


@app.command()
def export(
    model: ModelPath,
    out: Annotated[Text, Option(help="The file to write, such as model.onnx.")] = None,
    method: Annotated[Text, Option(help="A part of the network, such as one tower.")] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write a model as an ONNX file. It needs no Spark."""
    with _reported(flags := dict(locals())) as (job, result):
        job.require(out="--out")
        with _spark(job, flags):
            result |= scoring.export(job, load(model, trust=trust), method)


@app.command()
def doctor(
    config: Config = None, master: Master = None, as_json: AsJson = False, verbose: Verbose = False
) -> None:
    """Check the cluster, and say which strategy will run."""
    with _reported(flags := dict(locals())) as (job, result), _spark(job, flags) as spark:
        from sparktrain.cli.doctor import examine

        result |= examine(spark.session)
    if result["problems"]:
        raise typer.Exit(FAILED)


@app.command()
def submit_file() -> None:
    """Print the file for: spark-submit "$(sparktrain submit-file)" train ..."""
    print(Path(__file__).with_name("submit.py"))


@app.callback(invoke_without_command=True)
def _top(version: Annotated[bool, Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"sparktrain {__version__}")


def main() -> None:
    app(prog_name="sparktrain")


@contextlib.contextmanager
def _spark(job: JobConfig, flags: dict[str, Any]) -> Iterator[LazySpark]:
    with contextlib.ExitStack() as resources:
        spark = LazySpark(job.master, job.settings(), resources, log=flags["verbose"])
        if spark.is_elsewhere:
            _ = spark.session  # which says what a path with no scheme means
        yield spark


def _refuse_own_input(out: str, *inputs: str) -> None:
    def resolved(location: str) -> Path:
        local = local_path(location)
        return Path(location) if local is None else Path(local).resolve()

    if any(resolved(path).is_relative_to(resolved(out)) for path in inputs):
        raise ConfigurationError(f"--out {out} holds this command's own input. Name another.")


@contextlib.contextmanager
def _reported(flags: dict[str, Any]) -> Iterator[tuple[JobConfig, dict[str, Any]]]:
    result: dict[str, Any] = {}
    if flags["verbose"]:
        log_to_standard_error(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning  # type: ignore[assignment]
            own = {name: value for name, value in flags.items() if name not in _NOT_OF_THE_JOB}
            yield JobConfig.of(flags.get("config"), **own), result
    except Exception as raised:
        if flags["verbose"]:
            raise
        message, code = _explained(translate(raised))
        message = redacted(in_flag_words(message))
        say(f"error: {message}")
        if flags["as_json"]:
            print(json.dumps({"error": message}))
        raise typer.Exit(code) from None
    for name in {"text", "out"} & result.keys():
        result[name] = redacted(result[name])
    text = result.pop("text")
    print(json.dumps(without_nan(result), default=str) if flags["as_json"] else text)


def _explained(error: BaseException) -> tuple[str, int]:
    if isinstance(error, SparkTrainError):
        mistake = isinstance(error, ConfigurationError | DataError | StorageError)
        return str(error), MISTAKE if mistake else FAILED
    if ours := re.search(r"(?m)^sparktrain\.errors\.DataError: (.+)", str(error)):  # in a task
        return ours[1], MISTAKE
    causes = re.findall(r"^(?:Caused by)?: [\w.$]+: (.+)", str(error), re.MULTILINE)
    first = (causes[-1:] or str(error).strip().splitlines() or [type(error).__name__])[0]
    mistake = type(error).__name__ in ("AnalysisException", "IllegalArgumentException")
    return first[:500] + " (--verbose shows more)" * (not mistake), MISTAKE if mistake else FAILED
