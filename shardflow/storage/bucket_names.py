"""What to tell a user whose bucket's name breaks its service's rules.

No name is refused here, because old buckets on AWS and some compatible services follow looser rules. The advice is
added to the service's own refusal.
"""

import re
from typing import Literal

Service = Literal["s3", "gcs", "azure"]

_RULES: dict[Service, tuple[str, str]] = {
    "s3": (r"(?!.*\.\.)(?!(\d+\.){3}\d+$)[a-z0-9][a-z0-9.-]{1,61}[a-z0-9]", "dots and hyphens"),
    "gcs": (r"(?!(\d+\.){3}\d+$)(?!.*[^.]{64})[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", "dots, hyphens and underscores"),
    "azure": (r"(?!.*--)[a-z0-9][a-z0-9-]{1,61}[a-z0-9]|\$(root|web|logs)", "single hyphens"),
}
_HOST = re.compile(r".+:\d+|(\d+\.){3}\d+")


def naming_advice(service: Service, name: str) -> str:
    """It is empty for a name that follows the rules."""
    pattern, signs = _RULES[service]
    if re.fullmatch(pattern, name):
        return ""
    noun, option = ("container", "connection_string") if service == "azure" else ("bucket", "endpoint_url")
    if _HOST.fullmatch(name):
        return f"{name!r} is a server's address. Put it in the option {option}, and the {noun}'s name in the URL."
    return (
        f"{name!r} is not a valid {noun} name. Check the URL: a {noun}'s name has 3 to 63 lowercase letters, digits, "
        f"{signs}, and begins and ends with a letter or a digit."
    )
