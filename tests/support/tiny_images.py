"""Tiny random image models, and a folder of images to train on."""

import numpy as np
import torch
from PIL import Image

from tests.support import tiny
from trainer.methods.diffusion.backbone import FlowConfig, FlowTransformer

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
    (folder / "image_reward").mkdir(exist_ok=True)
    torch.save(image_reward_weights(), folder / "image_reward/ImageReward.pt")


def image_reward_weights():
    """One block of each encoder, under the names that ImageReward's authors give them."""
    vision = {"patch_embed.proj": (128, 3, 16, 16), "norm": (128,)}
    block = {"attn.qkv": (384, 128), "attn.proj": (128, 128), "mlp.fc1": (32, 128), "mlp.fc2": (128, 32)}
    block |= {"norm1": (128,), "norm2": (128,)}
    vision |= {f"blocks.0.{name}": shape for name, shape in block.items()}
    block = {"intermediate.dense": (32, 192), "output.dense": (192, 32), "output.LayerNorm": (192,)}
    for kind, read in (("attention", 192), ("crossattention", 128)):
        block |= {f"{kind}.self.{name}": (192, read) for name in ("key", "value")}
        block |= {f"{kind}.{name}": (192, 192) for name in ("self.query", "output.dense")}
        block[f"{kind}.output.LayerNorm"] = (192,)
    layers = {f"blip.visual_encoder.{name}": shape for name, shape in vision.items()}
    layers |= {f"blip.text_encoder.encoder.layer.0.{name}": shape for name, shape in block.items()}
    layers["blip.text_encoder.embeddings.LayerNorm"] = (192,)
    head = {0: (1024, 192), 2: (128, 1024), 4: (64, 128), 6: (16, 64), 7: (1, 16)}
    layers |= {f"mlp.layers.{number}": shape for number, shape in head.items()}
    shapes = {"blip.visual_encoder.cls_token": (1, 1, 128), "blip.visual_encoder.pos_embed": (1, 197, 128)}
    for name, rows in (("word", 100), ("position", 512)):
        shapes[f"blip.text_encoder.embeddings.{name}_embeddings.weight"] = (rows, 192)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    drawn = {name: torch.rand(shape, generator=generator) - 0.5 for name, shape in shapes.items()}
    return {name: 4 * each / each[0].numel() ** 0.5 for name, each in drawn.items()}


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
