"""A script that prints, as JSON, the tokenizer that `transformers` builds from a model's folder.

`AutoTokenizer` does more than read `tokenizer.json`, so only it gives the ids that `transformers` gives. Importing it
brings in torch, which would cost a router over 200 MB for life. In a process of its own it can do without.
"""

import gc
import json
import sys


def export(folder: str) -> str:
    sys.modules["torch"] = None  # type: ignore[assignment]
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    template = tokenizer.chat_template
    return json.dumps(
        {
            "definition": tokenizer.backend_tokenizer.to_str(),
            "special_tokens": tokenizer.special_tokens_map,
            "eos_token_id": tokenizer.eos_token_id,
            "chat_template": template.get("default") if isinstance(template, dict) else template,
        }
    )


if __name__ == "__main__":
    gc.disable()  # The process is short, and mostly imports.
    try:
        print(export(sys.argv[1]))
    except Exception as error:
        sys.exit(" ".join(str(error).split()))
