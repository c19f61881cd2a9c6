"""docs/options.md is generated from the options."""

from docs.generate_options import PAGE, page
from shardflow.flows.config.models import FLOWS, model_for
from shardflow.options.errors import flag_for


def test_the_page_is_current():
    assert PAGE.read_text() == page(), "Run `make docs`."


def test_every_key_of_a_config_is_on_the_page():
    text = PAGE.read_text()
    keys = {field.alias or key for flow in FLOWS for key, field in model_for(flow).model_fields.items()}
    missing = {key for key in keys if not any(f"`{name}{end}" in text for name in (key, flag_for(key)) for end in "` ")}
    assert missing == {"flow", "sources", "$schema"}  # The arguments, and a hint for editors.
