"""The settings of the training loop."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from steadyrun.base.intervals import Interval, check_interval, seconds
from steadyrun.base.settings import Settings, setting
from steadyrun.errors import BadInput

ScheduleName = Literal["constant", "linear", "cosine", "cosine-restarts", "exponential", "wsd"]
ORDERED_PARTS = 8  # micro-batches in a batch, where they must not depend on the number of ranks


def _check_best(best: str) -> None:
    metric, _, direction = best.rpartition(":")
    if best != "never" and ("/" not in metric or direction not in ("min", "max")):
        raise ValueError("expected SET/METRIC:min or SET/METRIC:max, such as val/loss:min")


def interval(default: Interval | None, help: str) -> Interval:
    """Declare a setting that is a number of steps or epochs, a time or "never"."""
    return setting(default, help, check=check_interval, metavar="INTERVAL")  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """What the loop needs. The defaults leave the optimizer as it was made."""

    # Length
    steps: int | Literal["forever"] | None = setting(None, "total number of updates", least=0)
    epochs: float | None = setting(
        None, "total passes over the data, instead of steps", above=0, most=1e18
    )
    max_time: float | str | None = setting(
        None, "save and exit with status 75 within this time", check=seconds, metavar="TIME"
    )
    seed: int = setting(0, "seed of the data order, dropout and augmentation")

    # Batch
    batch_size: int | None = setting(
        None, "examples per update, over all processes; else a DataLoader's own, or 32", least=1
    )
    micro_batch_size: int | None = setting(
        None, "examples per forward pass; else each process's part of the batch", least=1
    )
    loader_workers: int | None = setting(
        None, "processes that load examples; else a DataLoader's own, or 0", least=0
    )

    # Update
    lr: float | None = setting(None, "peak learning rate", least=0, most=1e30)
    schedule: ScheduleName | Callable[[int], float] = setting(
        "constant", "how the rate moves after the warm-up"
    )
    warmup: int = setting(0, "steps over which the rate rises to its peak", least=0)
    min_lr: float = setting(0.0, "floor to which the schedule decays", least=0)
    period: int | None = setting(
        None, "steps in the first cycle of cosine-restarts, or per decay of exponential", least=1
    )
    period_growth: float = setting(1.0, "each cycle is this many times the last", least=1)
    decay_rate: float = setting(0.1, "exponential's factor per period", above=0, most=1)
    decay_fraction: float = setting(0.2, "share of the steps that wsd decays in", above=0, most=1)
    weight_decay: float | None = setting(
        None, "weight decay of the groups that decay", least=0, most=1e30
    )
    clip: float | None = setting(None, "largest gradient norm; 0 for no clipping", least=0)
    ema: float | None = setting(None, "decay of an average of the weights", least=0, below=1)

    # Saving
    save_every: Interval = interval("10m", "how often to save")
    keep: int = setting(2, "how many of the latest checkpoints to keep", least=1)
    keep_every: Interval = interval("never", "also keep one checkpoint per this interval")

    # Scoring
    eval_every: Interval | None = interval(None, "how often to evaluate; else set by the sizes")
    best: str | None = setting(
        None,
        "the score that picks the best weights, or never; val/loss:min if there is a val",
        check=_check_best,
        metavar="SET/METRIC:min|max",
    )
    patience: int | None = setting(None, "finish after this many scores with no gain", least=1)
    tolerance: float = setting(0.0, "smallest gain that renews the patience", least=0)
    min_steps: int = setting(0, "steps before the patience can end the run", least=0)
    log_every: Interval = interval(10, "how often to write a row of metrics")

    # Divergence
    spike_factor: float = setting(
        10.0, "scales the guard's limits on finite losses; 0 turns them off", least=0
    )
    max_skips: int = setting(10, "roll back after this many bad steps close together", least=1)
    rollbacks: int = setting(3, "rollbacks for one trouble before the run fails", least=0)
    anchor_every: int = setting(1000, "steps between the checkpoints for rollbacks", least=1)

    # Machine
    device: str = setting("auto", "auto, cpu, cuda, cuda:N, mps or xla")
    precision: Literal["auto", "fp32", "bf16", "fp16"] = setting(
        "fp32", "type of the forward pass; auto is 16 bits where they are quicker"
    )
    compile: bool = setting(False, "compile the loss with torch.compile")
    deterministic: bool = setting(True, "on CUDA, use only kernels that repeat their bits")
    threads: int | None = setting(None, "CPU threads per process", least=1, most=1024)
    parallel: Literal["ddp", "ordered", "fsdp", "local"] = setting(
        "ddp", "how processes share the work; ordered gives the same bits on any number"
    )
    sync_every: int = setting(16, "steps between averagings with --parallel local", least=1)
    debug: Literal["never", "start", "interrupt"] = setting(
        "never", "enter the debugger before the first step, or on Ctrl-C"
    )
    quiet: bool = setting(False, "print only warnings and errors")

    def __post_init__(self) -> None:
        if hasattr(self.schedule, "optimizer"):
            raise BadInput(
                "Expected schedule as a name or a function of the step. A torch scheduler goes in "
                "Run(state=...), and a hook steps it."
            )
        super().__post_init__()
        if self.steps is not None and self.epochs is not None:
            raise BadInput("Give steps or epochs, not both.")
        if self.schedule == "cosine-restarts" and self.period is None:
            raise BadInput("The schedule cosine-restarts needs a period (--period STEPS).")
        if self.steps == "forever" and needs_total(self):
            raise BadInput(
                f"The schedule {self.schedule} needs a total, but steps is forever. "
                "Give a number of steps, or use the schedule constant or cosine-restarts."
            )


def needs_total(config: Config) -> bool:
    """Whether the schedule has to know where the run ends."""
    endless_decay = config.schedule == "exponential" and config.period is not None
    return config.schedule in ("linear", "cosine", "wsd", "exponential") and not endless_decay
