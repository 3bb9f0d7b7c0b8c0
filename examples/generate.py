"""generate.py MODEL PROMPT: prints a model's continuation of a text as it is written.

It needs the penstock package, and the program on the PATH or in PENSTOCK_BINARY.
"""

import sys

import penstock

if len(sys.argv) != 3:
    sys.exit(f"usage: {sys.argv[0]} MODEL PROMPT")
model, prompt = sys.argv[1:]

try:
    with penstock.Server(model) as server:
        for delta in server.stream_generate(prompt, max_tokens=32, temperature=0):
            print(delta.text, end="", flush=True)
        print()
except (penstock.StartError, penstock.APIError) as error:
    sys.exit(str(error))
