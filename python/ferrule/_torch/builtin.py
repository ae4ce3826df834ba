"""The built-in operators. Importing this registers them."""

from ferrule._torch import retired
from ferrule._torch.load import load_builtins

ops = load_builtins()
retired.register()
