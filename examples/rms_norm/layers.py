import torch


class RMSNorm(torch.nn.Module):
    """`kernelize` gives its `forward` to a model's own norm, which has the weight."""

    can_torch_compile = True

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return torch.ops.norms.rms_norm(hidden_states, self.weight, self.variance_epsilon)
