"""A tiny vision-language model with SmolVLM's architecture."""

from itertools import pairwise

import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from tests.tiny_models import DECODER_CONFIG, VISION_CONFIG, build_tokenizer

_CHAT_TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.role }}\n"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end>{% endfor %}<turn>assistant{{ '\n' }}"
)


def create_vision_model(directory, fixed_response=None):
    """Save a model that always generates `fixed_response`, or has random weights, and return its path."""
    tokenizer = build_tokenizer(
        None, ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
    )
    image_size = {"longest_edge": VISION_CONFIG["image_size"]}
    image_processor = Idefics3ImageProcessorPil(size=image_size, max_image_size=image_size)
    processor = transformers.Idefics3Processor(
        image_processor, tokenizer, image_seq_len=1, chat_template=_CHAT_TEMPLATE
    )
    config = transformers.Idefics3Config(
        text_config=DECODER_CONFIG | {"model_type": "llama", "pad_token_id": 0},
        vision_config=VISION_CONFIG,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if fixed_response:
        for weight in model.parameters():
            weight.data.zero_()
        model.model.text_model.norm.weight.data += 1
        tokens = tokenizer.encode(f"\n{fixed_response}<end>", add_special_tokens=False)
        for dimension, (token, next_token) in enumerate(pairwise(tokens)):
            model.get_input_embeddings().weight.data[token, dimension] = 1
            model.lm_head.weight.data[next_token, dimension] = 1
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)
