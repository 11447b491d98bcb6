"""Says where a development build stands among its package's releases."""

from packaging.version import Version

#: It is later than any release.
NEWEST = Version("9999")


def comparable(version: str) -> Version:
    """Returns the version to hold against a range of releases.

    A build from a checkout without tags has a placeholder for its number, such as SGLang's 0.0.0.dev1 or vLLM's
    0.1.dev1. It is made from the newest source, so it counts as newer than any release.
    """
    parsed = Version(version)
    all_zeros = not any(parsed.release)
    before_first_tag = parsed.release == (0, 1) and parsed.is_devrelease
    if all_zeros or before_first_tag:
        return NEWEST
    return parsed
