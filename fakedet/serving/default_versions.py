"""The detectors that come with fakedet. `default` names the latest version.

A refit is a new version, because stored runs and their fitted thresholds refer to the earlier ones.
"""

from pathlib import Path

DEFAULT_DETECTOR = "default"
DEFAULT_VERSIONS = ("default-v1", "default-v2")
DEFAULT_DIRECTORIES = {
    version: Path(__file__).with_name(DEFAULT_DETECTOR) / version for version in DEFAULT_VERSIONS
}
LATEST_VERSION = DEFAULT_VERSIONS[-1]


def pin_references(references: str, version: str = LATEST_VERSION) -> str:
    """Return `references`, which are joined by "+", with `version` in place of `default`."""
    return "+".join(
        version if reference == DEFAULT_DETECTOR else reference
        for reference in references.split("+")
    )
