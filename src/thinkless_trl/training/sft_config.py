"""Stage 1's settings."""

from dataclasses import dataclass

from trl import SFTConfig

from ..arguments import option
from ..errors import ThinklessError
from .base_config import HybridConfig


@dataclass
class HybridSFTConfig(HybridConfig, SFTConfig):
    """`SFTConfig` for paired distillation. Batch sizes count samples, and a pair is two samples."""

    max_length: int | None = option(16384, "Longer samples are clipped. The model's context lowers it.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("max_length")
        self.require("truncation_mode", ("keep_start",), "it would clip the prompt and the control token")
        self.require("completion_only_loss", (None, True), "the warm-up trains on answers alone")
        self.require("assistant_only_loss", (False,), "the loss already covers just the answer, from its control token")
        if self.packing:
            self.require("packing_strategy", ("bfd", "bfd_split"), "it would split answers from their prompts")
        if (self.dataset_kwargs or {}).get("skip_prepare_dataset"):
            raise ThinklessError("`skip_prepare_dataset` would leave pairs without control tokens. Remove it.")
