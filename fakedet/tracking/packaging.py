"""Packaging a saved detector as an MLflow model that loads where fakedet is not installed."""

import ast
import re
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import mlflow
from packaging.requirements import Requirement

from fakedet.serving.card import BUNDLE_DIRECTORY, CARD_FILE, STATE_FILE
from fakedet.serving.default_versions import DEFAULT_DIRECTORIES
from fakedet.serving.serialization import CODE_FILE, REFERENCE_IMAGES

_LOADER_MODULE = "fakedet_loader"
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_ENTRY_MODULES = ("fakedet.__main__", "fakedet.api", "fakedet.tracking.pyfunc")
_DATA_FILES = [
    (directory / name).relative_to(_PACKAGE_DIRECTORY)
    for directory in DEFAULT_DIRECTORIES.values()
    for name in (CARD_FILE, STATE_FILE)
]
_IMPORT_STATEMENT = re.compile(r"from (fakedet[\w.]*) import (\([^)]*\)|.*)")
_REGISTRY_CLASS_PATH = re.compile(r'"([\w.]+):[A-Z]\w+"')
"""A `module:Class` within `fakedet.models`, which the registry imports on first use."""
_LOADER_SOURCE = '''"""Loads this model with the installed fakedet, or else with this copy."""

import sys
import tempfile
import zipfile
from importlib.util import find_spec
from pathlib import Path

if not find_spec("fakedet"):
    _unpacked = tempfile.TemporaryDirectory(prefix="fakedet-")
    with zipfile.ZipFile(Path(__file__).with_name("fakedet.zip")) as archive:
        archive.extractall(_unpacked.name)
    sys.path.append(_unpacked.name)

from fakedet.tracking.pyfunc import _load_pyfunc
'''


def write_mlflow_model(directory: Path, write_bundle: Callable[[Path], None]) -> None:
    """Write an MLflow model. It names a loader module, so MLflow stores no pickle.

    Args:
        directory: An empty directory for the model.
        write_bundle: Writes the detector's files to the directory that it is given.
    """
    from mlflow.models import ModelSignature
    from mlflow.types import ColSpec, Schema
    from mlflow.types.schema import AnyType

    with tempfile.TemporaryDirectory() as temporary_directory, warnings.catch_warnings():
        # With an input example, MLflow would load a second copy of the model to validate it.
        warnings.filterwarnings("ignore", message=".*input example was not provided")
        bundle = Path(temporary_directory, BUNDLE_DIRECTORY)
        bundle.mkdir()
        write_bundle(bundle)
        mlflow.pyfunc.save_model(
            directory,
            loader_module=_LOADER_MODULE,
            code_paths=_write_code(Path(temporary_directory)),
            data_path=str(bundle),
            # The model server would decode a binary column itself, and corrupt a data: URI.
            signature=ModelSignature(Schema([ColSpec(AnyType(), "image")])),
            pip_requirements=_get_requirements(bundle),
        )


def _write_code(directory: Path) -> list[str]:
    """Write the loader and an archive of fakedet to `directory`, and return their paths.

    fakedet is not listed as a requirement, because pip could resolve that name to another package.
    """
    loader_path, archive_path = directory / f"{_LOADER_MODULE}.py", directory / "fakedet.zip"
    loader_path.write_text(_LOADER_SOURCE, encoding="utf-8")
    files = [*_find_source_files(), *(_PACKAGE_DIRECTORY / path for path in _DATA_FILES)]
    with zipfile.ZipFile(
        archive_path, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False
    ) as archive:
        for file in sorted([*files, *REFERENCE_IMAGES]):
            archive.write(file, file.relative_to(_PACKAGE_DIRECTORY.parent))
    return [str(loader_path), str(archive_path)]


def _find_source_files() -> set[Path]:
    """Return the modules that `_ENTRY_MODULES` import, directly or not.

    The package directory may also hold a user's own files, such as keys, which must not be shared.
    """
    files: set[Path] = set()
    visited_names: set[str] = set()
    pending_names = list(_ENTRY_MODULES)
    while pending_names:
        module_name = pending_names.pop()
        if not module_name or module_name in visited_names:
            continue
        visited_names.add(module_name)
        path = _PACKAGE_DIRECTORY.parent.joinpath(*module_name.split("."))
        file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        if not file.is_file():  # It is a name within a module.
            continue
        files.add(file)
        source = file.read_text(encoding="utf-8")
        pending_names.append(module_name.rpartition(".")[0])
        pending_names += [f"fakedet.models.{name}" for name in _REGISTRY_CLASS_PATH.findall(source)]
        for parent, names in _IMPORT_STATEMENT.findall(source):
            pending_names += [parent, *(f"{parent}.{name}" for name in re.findall(r"\w+", names))]
    return files


def _get_requirements(bundle: Path) -> list[str]:
    """Pin fakedet's dependencies, and those of the user's code in `bundle`, as installed here."""
    names = _find_imported_distributions(bundle / CODE_FILE) - {"fakedet"}
    with suppress(metadata.PackageNotFoundError):
        for requirement in map(Requirement, metadata.requires("fakedet") or ()):
            if not requirement.marker or requirement.marker.evaluate():
                names.add(requirement.name)
    pins = set()
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            # A version with a local label, such as 2.16.0+cpu, is not on PyPI.
            public_version = metadata.version(name).partition("+")[0]
            pins.add(f"{name.lower()}=={public_version}")
    return sorted(pins)


def _find_imported_distributions(source_file: Path) -> set[str]:
    if not source_file.is_file():
        return set()
    modules = []
    for node in ast.walk(ast.parse(source_file.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.append(node.module or "")
    distributions = _get_distributions_by_package()
    return {name for module in modules for name in distributions.get(module.partition(".")[0], ())}


@cache
def _get_distributions_by_package() -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
