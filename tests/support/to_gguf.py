"""Downloads a small Llama model and writes it in llama.cpp's format.

Run as `python to_gguf.py REPOSITORY OUTPUT`, where the gguf and huggingface-hub packages are.
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download


def tensors(file):
    """NumPy has no bfloat16, which is the upper half of a float32."""
    data = np.memmap(file, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    for name, place in json.loads(data[8:start].tobytes()).items():
        if name != "__metadata__":
            assert place["dtype"] == "BF16"
            first, last = place["data_offsets"]
            halves = np.asarray(data[start + first : start + last]).view("<u2")
            yield name, (halves.astype("<u4") << 16).view("<f4").reshape(place["shape"])


def add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(writer, tokenizer, template):
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens, kinds = sorted(vocabulary, key=vocabulary.get), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.CONTROL if t in special else kinds.NORMAL for t in tokens])
    writer.add_token_merges(tokenizer["model"]["merges"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)


def add_weights(writer, config, file):
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head, eight_bits = (
        config["hidden_size"] // config["num_attention_heads"],
        gguf.GGMLQuantizationType.Q8_0,
    )
    for name, weights in tensors(file):
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves.
            halves = weights.reshape(-1, 2, head // 2, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        ours = names.get_name(name, try_suffixes=[".weight"])
        if weights.ndim == 1:
            writer.add_tensor(ours, weights)
        else:
            writer.add_tensor(ours, gguf.quantize(weights, eight_bits), raw_dtype=eight_bits)


def main(repository, output):
    def fetched(name):
        return json.loads(Path(hf_hub_download(repository, name)).read_text())

    writer, config = gguf.GGUFWriter(output, "llama"), fetched("config.json")
    add_shape(writer, config)
    add_tokenizer(
        writer, fetched("tokenizer.json"), fetched("tokenizer_config.json")["chat_template"]
    )
    add_weights(writer, config, hf_hub_download(repository, "model.safetensors"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
