"""Tiny checkpoints: real architectures and processors, with a few random weights."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import moondream_stub

TRANSFORMER_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
VISION_CONFIG = TRANSFORMER_CONFIG | {"image_size": 32, "patch_size": 8}
CENTRE_CROP = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
SQUARE_RESIZE = {"size": {"height": 32, "width": 32}}
TILE_GRIDS = [[32, 64], [64, 32], [64, 64], [96, 32], [32, 96]]


def build_checkpoint(kind, directory):
    """Write a checkpoint of `kind`, "moondream" or a key of `_BUILDERS`, to `directory`."""
    if kind == "moondream":
        build_moondream_checkpoint(directory)
        return
    torch.manual_seed(0)
    model, processor = _BUILDERS[kind]()
    model.save_pretrained(directory)
    processor.save_pretrained(directory)


def build_moondream_checkpoint(directory, **config_overrides):
    """Write a Moondream stub to `directory`, with `config_overrides` in its config.json.

    Load it with model=hf:<directory> and trust_remote_code=true.
    """
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copy(moondream_stub.__file__, directory / "hf_moondream.py")
    auto_map = {
        "AutoConfig": "hf_moondream.HfConfig",
        "AutoModelForCausalLM": "hf_moondream.HfMoondream",
    }
    config = {"model_type": "moondream1", "auto_map": auto_map, **config_overrides}
    (directory / "config.json").write_text(json.dumps(config))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = moondream_stub.HfMoondream(moondream_stub.HfConfig())
    save_file(model.bfloat16().state_dict(), directory / "model.safetensors")
    return directory


def build_tokenizer(template="<s> $A", **special_tokens):
    """Train a byte-level BPE tokenizer with extra `special_tokens`; `template` wraps each text."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<s>", "<unk>", "</s>", *special_tokens.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    corpus = [
        "You are an image forensics expert. This is a real fake with no technical interference",
        "Is the image real or fake?\n(A) Real\n(B) Fake",
    ]
    backend.train_from_iterator(corpus, trainer)
    backend.post_processor = processors.TemplateProcessing(
        template, special_tokens=[("<s>", 1), ("</s>", 3)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        extra_special_tokens=special_tokens,
        model_input_names=["input_ids", "attention_mask"],
    )


def _build_text_config(tokenizer, **overrides):
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    return TRANSFORMER_CONFIG | token_ids | {"vocab_size": len(tokenizer)} | overrides


def _build_language_config(tokenizer, **overrides):
    # Large weights, so that a wrong position or a missing example changes the logits clearly.
    return _build_text_config(
        tokenizer, num_key_value_heads=2, head_dim=8, initializer_range=0.3, **overrides
    )


def build_chat_template(image_token):
    return (
        "{% for turn in messages %}{{ '[INST] ' if turn.role == 'user' else ' ' }}"
        "{% for part in turn.content %}"
        f"{{{{ '{image_token}\\n' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{{ ' [/INST]' if turn.role == 'user' else '</s> ' }}{% endfor %}"
    )


def _build_clip():
    tokenizer = build_tokenizer("<s> $A </s>")
    config = transformers.CLIPConfig(
        text_config=_build_text_config(tokenizer), vision_config=VISION_CONFIG, projection_dim=16
    )
    return transformers.CLIPModel(config), transformers.CLIPProcessor(
        transformers.CLIPImageProcessorPil(**CENTRE_CROP), tokenizer
    )


def _build_siglip():
    tokenizer = build_tokenizer("$A </s>")
    config = transformers.SiglipConfig(
        text_config=_build_text_config(tokenizer), vision_config=VISION_CONFIG
    )
    return transformers.SiglipModel(config), transformers.SiglipProcessor(
        transformers.SiglipImageProcessorPil(**SQUARE_RESIZE), tokenizer
    )


def _build_llava_next():
    tokenizer = build_tokenizer(image_token="<image>")
    config = transformers.LlavaNextConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION_CONFIG),
        text_config=transformers.MistralConfig(
            **_build_language_config(tokenizer, sliding_window=None, max_position_embeddings=1024)
        ),
        image_token_index=tokenizer.image_token_id,
        image_grid_pinpoints=TILE_GRIDS,
    )
    processor = transformers.LlavaNextProcessor(
        transformers.LlavaNextImageProcessorPil(image_grid_pinpoints=TILE_GRIDS, **CENTRE_CROP),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=build_chat_template("<image>"),
    )
    return transformers.LlavaNextForConditionalGeneration(config), processor


def _build_idefics3():
    tokenizer = build_tokenizer(image_token="<image>")
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        ),
        tokenizer,
        image_seq_len=4,
        chat_template=build_chat_template("<image>"),
    )
    config = transformers.Idefics3Config(
        vision_config=VISION_CONFIG,
        text_config=transformers.LlamaConfig(**_build_language_config(tokenizer)),
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
        scale_factor=2,
    )
    return transformers.Idefics3ForConditionalGeneration(config), processor


def _build_gemma3():
    tokenizer = build_tokenizer(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    config = transformers.Gemma3Config(
        vision_config=VISION_CONFIG,
        text_config=_build_language_config(tokenizer),
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessorPil(**SQUARE_RESIZE),
        tokenizer,
        chat_template=build_chat_template("<boi>"),
        image_seq_length=4,
    )
    return model, processor


def _build_classifier():
    config = transformers.ViTConfig(
        **VISION_CONFIG, id2label={0: "artificial", 1: "human"}, initializer_range=0.2
    )
    return transformers.ViTForImageClassification(config), transformers.ViTImageProcessorPil(
        **SQUARE_RESIZE
    )


_BUILDERS = {
    "clip": _build_clip,
    "siglip": _build_siglip,
    "llava_next": _build_llava_next,
    "idefics3": _build_idefics3,
    "gemma3": _build_gemma3,
    "classifier": _build_classifier,
}
