"""The spiral classifier's validation loss, as a function and as `python examples/evaluate.py FILE.safetensors`."""

import sys

from safetensors.torch import load_file
from train import make_model, validation_loss

model = make_model()


def loss(state):
    model.load_state_dict(state)
    return validation_loss(model)


if __name__ == "__main__":
    print(f"validation loss {loss(load_file(sys.argv[1])):.5f}")
