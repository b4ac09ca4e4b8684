"""What to tell someone who starts htserve with llama-server's flags."""

from collections.abc import Iterable

KEY_VARIABLES = ("LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE")

EQUIVALENTS = {
    "-m --model": "the MODEL argument, as in `htserve serve model.gguf`",
    "-hf -hfr --hf-repo -hff --hf-file": "the MODEL argument, as in `htserve serve owner/name:Q4_K_M`",
    "-c --ctx-size": "--context-length for one request, and --max-total-tokens for all",
    "--rope-scaling --rope-scale": "--yarn-factor",
    "--yarn-orig-ctx": "--yarn-original-context",
    "-np --parallel": "--max-running-requests",
    "-a --alias": "--served-model-name",
    "-ctk -ctv --cache-type-k --cache-type-v": "--kv-cache-dtype, for keys and values alike",
    "-ts --tensor-split -sm --split-mode": "--rank-tp-ratio to split tensors, or --rank-layer-ratio to split by layers",
    "-dev -mg --main-gpu": "--rank-gpu-id",
    "-fitt --fit-target": "--rank-auto-reserve-mib",
    "--spec-type": "--speculative-algorithm",
    "-md --model-draft --spec-draft-model -hfd --hf-repo-draft": "--speculative-draft-model-path",
    "--draft --draft-n --draft-max --spec-draft-n-max": "--speculative-num-steps",
    "-mm -mmu --mmproj-url": "--mmproj, with a file",
    "--no-mmproj": "--mmproj none",
    "--chat-template-file": "--chat-template",
    "--temp": "--temperature",
    "--repeat-penalty": "--repetition-penalty",
    "-rea --reasoning": "--thinking",
    "--reasoning-budget": "--thinking-budget",
    "--models-preset": "--config",
    "--slot-save-path": "--hibernate-dir",
    "--api-key-file": "--api-key, or $HTSERVE_API_KEY",
}
NEEDLESS = {
    "-ngl --gpu-layers --n-gpu-layers -cmoe --cpu-moe -ncmoe --n-cpu-moe -ot --override-tensor -fit --fit": (
        "what does not fit the cards goes to RAM, up to --cpu-offload-gb"
    ),
    "--mmproj-offload --no-mmproj-offload": "a vision tower goes to RAM when the card is short",
    "-fa --flash-attn": "flash attention is always on",
    "--jinja --reasoning-format": "the model's template is always used, and its thoughts are always set apart",
    "-b --batch-size -ub --ubatch-size -t --threads -tb --threads-batch --threads-http": "that is chosen for you",
    "-cb --cont-batching -kvu --kv-unified": "requests always run together, in one KV cache",
    "--cache-prompt --cache-reuse -cram --cache-ram -ctxcp --ctx-checkpoints": "the prefix cache is always on",
    "--mlock --mmap --no-mmap": "weights are copied out of the file, and those in RAM for a card are pinned",
    "--metrics --props --webui": "that is always served",
    "--models-autoload": "a library's models always load on demand",
    "--no-context-shift": "a prompt that is too long is always refused",
}


def advice_on(arguments: Iterable[str]) -> str | None:
    for flag in (argument.partition("=")[0] for argument in arguments):
        for table, verdict in (EQUIVALENTS, "Use"), (NEEDLESS, "Leave it out:"):
            for flags, advice in table.items():
                if flag in flags.split():
                    return f"{flag} is llama-server's flag. {verdict} {advice}."
    return None
