"""Prints the validation loss of the spiral classifier's weights: `python examples/evaluate.py FILE.safetensors`."""

import sys

from safetensors.torch import load_file
from train import make_model, validation_loss

model = make_model()
model.load_state_dict(load_file(sys.argv[1]))
print(f"validation loss {validation_loss(model):.5f}")
