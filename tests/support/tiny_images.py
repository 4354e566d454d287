"""Tiny random image models, and a folder of images to train on."""

import numpy as np
import torch
from PIL import Image

from tests.support import tiny
from trainer.methods.diffusion.flow_model import FlowConfig, FlowTransformer

PROMPTS = ["a b", "c", "d e f", "g h", "i"]
_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": len(tiny.WORDS), "max_position_embeddings": 8}
_TEXT |= {"bos_token_id": tiny.BOS, "eos_token_id": tiny.EOS, "pad_token_id": tiny.EOS}
_VISION = _SIZES | {"image_size": 8, "patch_size": 4}


def _tokenizer():
    from tokenizers import processors

    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 8
    ends = [("<bos>", tiny.BOS), ("<eos>", tiny.EOS)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<bos> $A <eos>", None, ends)
    return tokenizer


def pipeline():
    """A real StableDiffusion3Pipeline, with all three text encoders. It draws 16 x 16 pixels."""
    import diffusers
    import transformers

    torch.manual_seed(0)
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=32,
        caption_projection_dim=16,
        pooled_projection_dim=32,
        pos_embed_max_size=8,
    )
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4, 4),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=1,
        scaling_factor=1.5,
        shift_factor=0.06,
    )
    clip = transformers.CLIPTextConfig(projection_dim=16, **_TEXT)
    t5 = transformers.T5Config(
        vocab_size=len(tiny.WORDS), d_model=32, d_kv=8, d_ff=16, num_layers=1, num_heads=1
    )
    encoders = [transformers.CLIPTextModelWithProjection(clip) for _ in range(2)] + [
        transformers.T5EncoderModel(t5)
    ]
    text = [part for encoder in encoders for part in (encoder.eval(), _tokenizer())]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    return diffusers.StableDiffusion3Pipeline(transformer.eval(), scheduler, vae.eval(), *text)


def write_judges(folder):
    import transformers

    torch.manual_seed(0)
    labels = dict(enumerate(PROMPTS))
    vit = transformers.ViTConfig(id2label=labels, initializer_range=0.3, **_VISION)
    transformers.ViTForImageClassification(vit).save_pretrained(folder / "vit")
    transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained(folder / "vit")
    clip = transformers.CLIPConfig(text_config=_TEXT, vision_config=_VISION, projection_dim=8)
    transformers.CLIPModel(clip).save_pretrained(folder / "clip")
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8).save_pretrained(
        folder / "clip"
    )
    _tokenizer().save_pretrained(folder / "clip")


def write_inputs(project):
    """What the conformance jobs of `flow` and `diffusion` name."""
    torch.manual_seed(0)
    (project / "models/flow").mkdir(parents=True)
    FlowTransformer(FlowConfig(PROMPTS, 4, 1, 2, 16, 2, 2, guidable=True)).save(project / "models/flow")
    pipeline().save_pretrained(project / "models/sd3")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (5, 6, 9, 3), np.uint8)):
        folder = project / "pictures" / ("cats", "dogs")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return project
