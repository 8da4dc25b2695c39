"""Start the real server and check one reply, with none of the packages that the tests install."""

import json
import sys
import urllib.request

from servers import serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REQUEST = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "structured_outputs": {"regex": "The capital of France is [A-Z][a-z]+[.]"},
    "max_tokens": 20,
}

if __name__ == "__main__":
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with serving(MODEL, []) as server:
        url, body = f"{server.url}/v1/chat/completions", json.dumps(REQUEST).encode()
        with direct.open(url, body, timeout=120) as reply:
            text = json.load(reply)["choices"][0]["message"]["content"]
    print(text)
    sys.exit(0 if text == "The capital of France is Paris." else 1)
