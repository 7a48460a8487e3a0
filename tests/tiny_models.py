"""Tiny models of real architectures, with random or scripted weights and freshly trained tokenizers."""

import math
import tempfile
from itertools import pairwise

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.helpers import make_comment_rows

CHAT_TEMPLATE = (
    "{{ bos_token }}{{ date_string if date_string is defined else strftime_now('%d %b %Y') }}"
    "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}<turn>assistant\n"
)
_MESSAGES_TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endfor %}"
_GENERATION_TEMPLATE = _MESSAGES_TEMPLATE + "{% if add_generation_prompt %}<turn>assistant\n"
_THINK_TOKENS = ["<think>", "</think>"]
# A chat template modelled on each family's, and the special tokens that the family adds.
CHAT_FORMATS = {
    "plain": (_GENERATION_TEMPLATE + "{% endif %}", []),
    "gemma": (
        "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<turn>model\n{% endif %}",
        ["<end_of_turn>"],
    ),
    "qwen3": (
        _GENERATION_TEMPLATE + "{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}{% endif %}",
        [],
    ),
    "r1": (_GENERATION_TEMPLATE + "<think>{% endif %}", _THINK_TOKENS),
    "implicit-reasoning": (_GENERATION_TEMPLATE + "{% endif %}", _THINK_TOKENS),
    "high-effort-only": (
        "{{ raise_exception('only high') if reasoning_effort | default('high') != 'high' }}"
        + _MESSAGES_TEMPLATE,
        [],
    ),
    "magistral": (_GENERATION_TEMPLATE + "{% endif %}{# may write [THINK] #}", ["[THINK]", "[/THINK]"]),
    "gpt-oss": (
        "<|start|>system<|message|>Current date: {{ strftime_now('%Y-%m-%d') }}\n"
        "Reasoning: {{ reasoning_effort | default('medium') }}<|end|>"
        "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}"
        "<|message|>{{ m.content }}<|end|>{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}",
        ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"],
    ),
}
BASE_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 400,
}
DECODER_CONFIG = BASE_CONFIG | {
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.3,
}
SLIDING_WINDOW_CONFIG = DECODER_CONFIG | {
    "sliding_window": 16,
    "layer_types": ["sliding_attention", "full_attention"],
}
LLAMA3_ROPE_PARAMETERS = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}
CONFIG_BY_ARCHITECTURE = {
    "llama": DECODER_CONFIG,
    "mistral": DECODER_CONFIG | {"sliding_window": 16},
    "ministral3": DECODER_CONFIG,
    "mistral3": {
        "text_config": DECODER_CONFIG | {"model_type": "mistral", "sliding_window": None},
        "vision_config": VISION_CONFIG | {"model_type": "pixtral", "head_dim": 8},
    },
    "gpt_oss": SLIDING_WINDOW_CONFIG | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": SLIDING_WINDOW_CONFIG | {"use_sliding_window": True},
    "qwen3": DECODER_CONFIG,
    "gemma3_text": SLIDING_WINDOW_CONFIG,
    "gemma3": {
        "text_config": SLIDING_WINDOW_CONFIG,
        "vision_config": VISION_CONFIG,
        "mm_tokens_per_image": 4,
    },
    "gemma2": SLIDING_WINDOW_CONFIG | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0},
    "gemma3-capped": SLIDING_WINDOW_CONFIG | {"model_type": "gemma3_text", "final_logit_softcapping": 2.0},
    "llama-3.2": DECODER_CONFIG
    | {"model_type": "llama", "tie_word_embeddings": True, "rope_parameters": LLAMA3_ROPE_PARAMETERS},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 400, "initializer_range": 0.3},
}


def build_tokenizer(chat_template, special_tokens):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<bos>", "<end>", "<turn>", *special_tokens],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
    )
    tokenizer.train_from_iterator([row["text"] for row in make_comment_rows(200)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", "<bos> $A <end> $B", [("<bos>", 1), ("<end>", 2)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<bos>",
        eos_token="<end>",
        pad_token="<pad>",
        chat_template=chat_template,
    )


def get_auto_model_class(architecture):
    if architecture == "mistral3":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


class TinyModels:
    """A factory that saves models under `root`. Each method returns the path of a model directory."""

    def __init__(self, root):
        self.root = root

    def _get_or_create_model(self, name, model_class, config, chat_template=None, special_tokens=()):
        """Return the path of the model `name`, which is saved with random weights on the first call."""
        directory = self.root / name
        if not directory.exists():
            torch.manual_seed(0)
            model = model_class.from_config(config)
            if head := model.get_output_embeddings():
                head.weight.data *= 0.2  # flattens the distribution, so that every label can be scored
            model.save_pretrained(directory)
            build_tokenizer(chat_template, special_tokens).save_pretrained(directory)
        return str(directory)

    def create_decoder(self, architecture="llama", chat_template=CHAT_TEMPLATE, name=None, special_tokens=()):
        arguments = {"model_type": architecture} | CONFIG_BY_ARCHITECTURE[architecture]
        config = transformers.AutoConfig.for_model(
            bos_token_id=1, eos_token_id=2, pad_token_id=0, **arguments
        )
        return self._get_or_create_model(
            name or architecture, get_auto_model_class(architecture), config, chat_template, special_tokens
        )

    def create_chat_model(self, family, architecture="llama"):
        template, special_tokens = CHAT_FORMATS[family]
        return self.create_decoder(architecture, template, f"{family}-on-{architecture}", special_tokens)

    def create_scripted_model(self, family, *sequences, architecture="llama"):
        """Return the path of a bigram model that generates `sequences`.

        Each sequence starts with the prompt's last token, and must not repeat a token. Where sequences
        diverge, each is e times as likely as the next.
        """
        template, special_tokens = CHAT_FORMATS[family]
        tokenizer = build_tokenizer(template, special_tokens)
        base_model = self.create_chat_model(family, architecture)
        model = get_auto_model_class(architecture).from_pretrained(base_model, tie_word_embeddings=False)
        for weight in model.parameters():
            weight.data.zero_()  # so that the layers leave the residual stream unchanged
        model.model.norm.weight.data += 1
        embeddings, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
        dimension_by_token = {}
        for rank, sequence in enumerate(sequences):
            for token, next_token in pairwise(tokenizer.encode(sequence, add_special_tokens=False)):
                dimension = dimension_by_token.setdefault(token, len(dimension_by_token))
                embeddings[token, dimension] = 1
                if not head[next_token, dimension]:
                    head[next_token, dimension] = (20 - rank) / math.sqrt(BASE_CONFIG["hidden_size"])
        directory = tempfile.mkdtemp(dir=self.root)
        model.save_pretrained(directory)
        tokenizer.save_pretrained(directory)
        return directory

    def create_encoder(self):
        return self._get_or_create_model(
            "encoder", transformers.AutoModel, transformers.BertConfig(**BASE_CONFIG)
        )

    def create_classifier(self, *labels):
        config = transformers.BertConfig(
            **BASE_CONFIG, id2label=dict(enumerate(labels)), initializer_range=0.5
        )
        return self._get_or_create_model(
            "-".join(labels), transformers.AutoModelForSequenceClassification, config
        )
