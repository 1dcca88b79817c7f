"""Under Lightning, rank 0 alone logs a metric with sync_dist=True. Start it with `python`: it makes its own ranks.

needs: lightning
"""

import lightning
import torch
from common import FIXED
from torch.utils.data import DataLoader


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch, index):
        loss = self.layer(batch).square().mean()
        if index == 4 and (self.trainer.is_global_zero or FIXED):
            self.log("loss", loss, sync_dist=True, logger=False)
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
accelerator = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
trainer = lightning.Trainer(accelerator=accelerator, strategy="ddp", devices=2, max_epochs=1, **quiet)
trainer.fit(Model(), DataLoader(torch.randn(64, 8), batch_size=4))
