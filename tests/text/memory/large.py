"""The configurations of large models, without weights, and their jobs' sizes on GPUs."""

from transformers import Qwen2Config, Qwen3_5TextConfig, Qwen3Config, Qwen3MoeConfig

from tests.support.running import load
from trainer.cluster.sizes import JobSizes
from trainer.launch.machines import Machines, separate_servers

LARGE = ["model.name=./7b", "sampling.max_new_tokens=512", "train.batch_size=64", "train.precision=auto"]
_QWEN3 = {  # the hidden size, the inner size, the layers and the heads
    "4b": (2560, 9728, 36, 32),
    "8b": (4096, 12288, 36, 32),
    "14b": (5120, 17408, 40, 40),
    "32b": (5120, 25600, 64, 64),
}


def write_models():
    """Write Qwen2.5's `7b`, and Qwen3's `4b`, `8b`, `14b`, `32b` and `30b-a3b`, and Qwen3.5's `9b`."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip(names, (3584, 18944, 28, 28), strict=True))
    Qwen2Config(vocab_size=152064, num_key_value_heads=4, **shape).save_pretrained("7b")
    for name, numbers in _QWEN3.items():
        shape = dict(zip(names, numbers, strict=True)) | {"tie_word_embeddings": name == "4b"}
        Qwen3Config(vocab_size=151936, num_key_value_heads=8, head_dim=128, **shape).save_pretrained(name)
    shape = dict(zip(names, (2048, 6144, 48, 32), strict=True)) | {"max_position_embeddings": 40960}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
    Qwen3MoeConfig(num_key_value_heads=4, head_dim=128, **shape, **experts).save_pretrained("30b-a3b")
    Qwen3_5TextConfig().save_pretrained("9b")


def sizes(*settings, gpus=8, gib=80, per_node=8):
    """Plan the job of `LARGE` with further settings."""
    job, per_node = load("rloo.yaml", *LARGE, *settings), min(gpus, per_node)
    servers = separate_servers(job, gpus // per_node, per_node, gib or 80)
    return JobSizes.of(job, Machines(gpus // per_node, per_node - servers.gpus, gib, servers))
