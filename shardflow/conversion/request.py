"""A request to convert, with its format and that format's settings checked against those that are installed."""

from shardflow.conversion.target_format import settings_of
from shardflow.formats import registry
from shardflow.options.averaging import AverageOptions, Averaging, averaging_for
from shardflow.options.checkpoints import ExportOptions, ReshapeOptions
from shardflow.options.checks import one_of
from shardflow.options.errors import refusal
from shardflow.options.fields import check_option
from shardflow.options.formats import Export, Reshape
from shardflow.options.jobs import Job, job_for


def averaging_job(options: AverageOptions) -> Averaging:
    _check_format("export", options)
    return averaging_for(options)


def conversion_job(options: ExportOptions | ReshapeOptions) -> Job:
    job = job_for(options)
    _check_format(job.verb, options)
    return job


def _check_format(verb: str, options: Export | Reshape) -> None:
    if options.format is not None:  # Otherwise the source decides, and the settings are checked once it is read.
        formats = registry.writable(verb)
        if options.format not in formats and options.format in registry.writable("reshape"):
            text = "{this} must be one of {listed}, not {value!r}. `shardflow reshape` writes that format."
            raise refusal(text, "format", listed=", ".join(formats), value=options.format)
        settings_of(formats[check_option("format", one_of(formats), options.format)], options)
