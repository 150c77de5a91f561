"""The settings of a sweep and of a cluster."""

from typing import Annotated, Literal

from fakedet.config.base import CASE_INSENSITIVE, Config, Role, declare_setting


class ClusterConfig(Config):
    """Where distributed work runs."""

    ray: str | None = declare_setting(
        None, Role.RUNTIME, "The address of a Ray cluster to run on, or auto."
    )


class SweepConfig(ClusterConfig):
    """The options of a sweep that are not swept."""

    config: str | None = declare_setting(
        None, Role.PROTOCOL, "The sweep file, as `mlflow run` passes it."
    )
    select_on: Annotated[Literal["test", "valid"], CASE_INSENSITIVE] = declare_setting(
        "test",
        Role.PROTOCOL,
        "valid: rank each model's candidates on the validation split, and test only the best.",
    )
    one_at_a_time: bool = declare_setting(
        False,
        Role.PROTOCOL,
        "Change one of a model's settings in each run, from a baseline of their first values.",
    )
    dry_run: bool = declare_setting(
        False, Role.RUNTIME, "List the runs and their planned calls; run nothing."
    )
