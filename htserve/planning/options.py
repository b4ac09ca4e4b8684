"""What the user may ask of a plan, and the checks that need no hardware."""

import math
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from htserve.errors import UserError
from htserve.planning.plan import Ratio
from htserve.specs.caches import KvDtype
from htserve.specs.draft import MAX_DRAFTS

MAX_RANKS = 8
MAX_REPLICAS = 8
MAX_RUNNING = 64
MAX_YARN_FACTOR = 1024
NO_MMPROJ = "none"
WITH_CPU = "cuda+cpu"  # cards, with a CPU stage


class Options(Struct, frozen=True, kw_only=True):
    """Each field is the flag of that name. None leaves the choice to the planner."""

    device: Literal["auto", "cuda", "cpu", "cuda+cpu"] = "auto"
    context_length: int | None = None
    yarn_factor: float | None = None
    yarn_original_context: int | None = None
    max_total_tokens: int | None = None
    max_running_requests: int | None = None
    kv_cache_dtype: KvDtype = "f16"
    cpu_offload_gb: float | Literal["auto"] | None = None  # unlike None, "auto" leaves a snapshot's older plan
    gguf_kernels: Literal["htserve", "sgl", "twins"] = "htserve"  # no flag asks for the fp32 twins, the tests' oracle
    accumulation_dtype: Literal["auto", "f32"] = "auto"
    dp_size: int = 1  # replicas, or with `enable_dp_attention` ranks
    enable_dp_attention: bool = False
    rank_gpu_id: tuple[str, ...] | None = None  # nvidia-smi's indices or UUIDs
    rank_tp_ratio: Ratio | tuple[Ratio, ...] | Literal["auto"] | None = None  # perhaps for each stage; "auto" is None
    rank_vocab_ratio: Ratio | None = None
    rank_kv_ratio: Ratio | Literal["auto"] | None = None  # "auto" shares by the memory left; None follows the heads
    rank_layer_ratio: Ratio | None = None
    rank_auto_reserve_mib: int | None = None
    speculative_algorithm: str = "auto"  # see `drafting.ALGORITHMS`; in any case
    speculative_draft_model_path: str | None = None  # a file
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int = 1
    mmproj: str | None = None  # a file, or NO_MMPROJ

    @property
    def stage_ratios(self) -> tuple[Ratio, ...] | None:
        """Of a grid. One tensor ratio holds for every stage."""
        if not (self.rank_layer_ratio and self._tp_ratios):
            return None
        return self._tp_ratios * (len(self.rank_layer_ratio) if len(self._tp_ratios) == 1 else 1)

    @property
    def _tp_ratios(self) -> tuple[Ratio, ...]:
        given: Any = self.rank_tp_ratio
        return () if given in (None, "auto") else given if given and isinstance(given[0], tuple) else (given,)

    @property
    def ratios(self) -> dict[str, Ratio]:
        """The ratios that were given in numbers, by flag. A grid's has the shares of one stage after another."""
        if stage_ratios := self.stage_ratios:
            return {"--rank-tp-ratio": sum(stage_ratios, ())}
        given = {
            "--rank-tp-ratio": self._tp_ratios[0] if self._tp_ratios else None,
            "--rank-vocab-ratio": self.rank_vocab_ratio,
            "--rank-kv-ratio": self.rank_kv_ratio,
            "--rank-layer-ratio": self.rank_layer_ratio,
        }
        return {flag: ratio for flag, ratio in given.items() if ratio is not None and ratio != "auto"}

    @property
    def n_ranks(self) -> int | None:
        counted = self.dp_size if self.enable_dp_attention and self.dp_size > 1 else None
        return next((len(entries) for entries in (self.rank_gpu_id, *self.ratios.values()) if entries), counted)

    @property
    def n_replicas(self) -> int:
        return 1 if self.enable_dp_attention else self.dp_size

    @property
    def fixes_split(self) -> bool:
        return bool(self.n_ranks or self.rank_kv_ratio or self.enable_dp_attention)

    @property
    def against_offload(self) -> str | None:
        """The flag that keeps all weights on the cards, if one does."""
        if self.enable_dp_attention:
            return "--enable-dp-attention"
        if self.gguf_kernels == "sgl":
            return "--gguf-kernels sgl"
        return "--cpu-offload-gb 0" if self.cpu_offload_gb == 0 else None

    @property
    def replicas(self) -> list["Options"]:
        """Those of each replica alone. Slashes cut --rank-gpu-id, or else it is cut into equal runs."""
        if self.enable_dp_attention:
            return [self]
        if not self.rank_gpu_id:
            return [replace(self, dp_size=1)] * self.dp_size
        ids, n_each = self.rank_gpu_id, max(1, len(self.rank_gpu_id) // self.dp_size)
        runs = [ids[start : start + n_each] for start in range(0, len(ids), n_each)]
        if "/" in (listed := ",".join(ids)):
            runs = [tuple(name.strip() for name in run.split(",")) for run in listed.split("/")]
        if len(runs) != self.dp_size or sum(map(len, runs)) < len(ids):
            raise UserError(
                f"--rank-gpu-id {listed} does not make the {self.dp_size} of --dp-size. Give each replica as many "
                "cards, or put a slash between two replicas, as in --dp-size 2 --rank-gpu-id 0/1,2."
            )
        return [replace(self, dp_size=1, rank_gpu_id=run) for run in runs]

    def check(self) -> None:
        self._check_counts()
        for replica in self.replicas:
            replica._check_ranks()
        if self.enable_dp_attention:
            self._check_dp_attention()
        if self.device == WITH_CPU and self.against_offload:
            raise UserError(f"--device {WITH_CPU} needs weights in RAM, which {self.against_offload} rules out.")

    def _check_dp_attention(self) -> None:
        if self.rank_layer_ratio or self.rank_vocab_ratio or self.rank_kv_ratio:
            raise UserError("--enable-dp-attention splits only experts, by --rank-tp-ratio. Leave other ratios out.")
        if self.cpu_offload_gb not in (None, 0, "auto"):
            raise UserError("--enable-dp-attention keeps all weights on the cards. Leave --cpu-offload-gb out.")
        if self.dp_size not in (1, self.n_ranks):
            raise UserError(
                f"With --enable-dp-attention, --dp-size {self.dp_size} counts the ranks, and there are {self.n_ranks}. "
                "Leave it out."
            )

    def _check_counts(self) -> None:
        limits = {
            "--dp-size": (self.dp_size, 1, MAX_REPLICAS),
            "--context-length": (self.context_length, 2, math.inf),
            "--yarn-factor": (self.yarn_factor, 1, MAX_YARN_FACTOR),
            "--yarn-original-context": (self.yarn_original_context, 2, math.inf),
            "--max-total-tokens": (self.max_total_tokens, 2, math.inf),
            "--max-running-requests": (self.max_running_requests, 1, MAX_RUNNING),
            "--rank-auto-reserve-mib": (self.rank_auto_reserve_mib, 0, math.inf),
            "--cpu-offload-gb": (None if self.cpu_offload_gb == "auto" else self.cpu_offload_gb, 0, math.inf),
            "--speculative-num-steps": (self.speculative_num_steps, 1, MAX_DRAFTS),
            "--speculative-eagle-topk": (self.speculative_eagle_topk, 1, MAX_DRAFTS),
        }
        for flag, (value, least, most) in limits.items():
            if value is not None and not least <= value <= most:
                allowed = f"{least} or more" if most == math.inf else f"{least} to {most}"
                raise UserError(f"{flag} is {value}. Give {allowed}.")
        if self.yarn_original_context and not self.yarn_factor:
            raise UserError("--yarn-original-context needs --yarn-factor. Give both, or neither.")
        if self.context_length and self.max_total_tokens and self.context_length > self.max_total_tokens:
            raise UserError("--context-length is more than --max-total-tokens. Lower the one or raise the other.")

    def _check_ranks(self) -> None:
        n_stages = len(self.rank_layer_ratio or (1,))
        if len(self._tp_ratios) not in (0, 1, n_stages):
            raise UserError(
                f"The slashes in --rank-tp-ratio make {len(self._tp_ratios)} stages. Give --rank-layer-ratio as many "
                "entries."
            )
        for flag, ratio in (self.ratios | {"--rank-layer-ratio": self.rank_layer_ratio or ()}).items():
            if not all(0 < weight < math.inf for weight in ratio):
                raise UserError(f"{flag} takes positive numbers, one for each rank, such as 2,1,1.")
        lengths = {flag: len(ratio) for flag, ratio in self.ratios.items()}
        if self.rank_gpu_id is not None:
            lengths["--rank-gpu-id"] = len(self.rank_gpu_id)
        for flag, length in lengths.items():
            if not 1 <= length <= MAX_RANKS:
                raise UserError(f"{flag} has {length} entries. Give one for each rank, 1 to {MAX_RANKS}.")
        if self.rank_layer_ratio and (self.rank_vocab_ratio or self.rank_kv_ratio):
            raise UserError("--rank-layer-ratio goes with no other ratio than --rank-tp-ratio. Leave the others out.")
        if self.device == "cpu" and self.rank_gpu_id:
            raise UserError("--rank-gpu-id names cards, but --device is cpu. A ratio alone makes several CPU ranks.")
        if self.device == "cpu" and self.gguf_kernels == "sgl":
            raise UserError("--gguf-kernels sgl needs a GPU, but --device is cpu. Leave one of them out.")
