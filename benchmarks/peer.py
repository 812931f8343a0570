"""What a user would write without this package: stock `GRPOTrainer`, with eq. 4's weights on its advantages."""

from trl import GRPOConfig, GRPOTrainer


class StockPort(GRPOTrainer):
    def __init__(self, *args, alpha, **kwargs):
        super().__init__(*args, **kwargs)
        self.alpha = alpha

    def compute_loss(self, model, inputs, **kwargs):
        tokens = inputs["completion_mask"].sum(1, keepdim=True)
        weights = (tokens / (tokens - 1).clamp(min=1)).repeat(1, inputs["completion_mask"].shape[1])
        weights[:, :1] = self.alpha * tokens
        return super().compute_loss(model, inputs | {"advantages": inputs["advantages"][:, None] * weights}, **kwargs)


def stock_port(model, reward, dataset, folder, alpha, processing_class=None, callbacks=None, **settings):
    args = GRPOConfig(str(folder), loss_type="grpo", scale_rewards="none", **settings)
    return StockPort(model, reward, args, dataset, None, processing_class, callbacks=callbacks, alpha=alpha)
