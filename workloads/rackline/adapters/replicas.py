"""Finds the tensors that are identical on all ranks."""

from collections.abc import Iterator

from torch import Tensor

from rackline.adapters import Adapters


def list_replicated_tensors(adapters: Adapters) -> Iterator[Tensor]:
    """Yield the parameters of the DDP models that span all ranks, and their state in torch's optimizers.

    Buffers differ between ranks. So may the state of other optimizers, or of one that holds only a part of
    the model, as the inner optimizer of ZeroRedundancyOptimizer does.
    """
    for model, state in list(adapters.ddp.models.items()):
        if not (state and state.plan and state.plan.world_size == adapters.context.plan.world_size):
            continue
        named_parameters = model.module.named_parameters()
        parameters = {tensor for name, tensor in named_parameters if name not in model.parameters_to_ignore}
        yield from parameters
        optimizers = [
            optimizer
            for optimizer in adapters.context.optimizers
            if type(optimizer).__module__.startswith("torch.optim.")
        ]
        optimized_parameters = {
            parameter
            for optimizer in optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        if any(parameter.requires_grad for parameter in parameters - optimized_parameters):
            continue
        for optimizer in optimizers:
            for parameter in parameters:
                values = optimizer.state.get(parameter, {}).values()
                yield from (value for value in values if isinstance(value, Tensor))
