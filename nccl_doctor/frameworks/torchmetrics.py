from .table import Framework, Phase

_METRIC = r"/metric\.py"

TORCHMETRICS = Framework(
    "torchmetrics",
    r"(^|/)torchmetrics/(metric\.py|collections\.py|aggregation\.py|utilities/|wrappers/)",
    phases=(
        Phase(
            "forward",
            "syncing a step",
            _METRIC,
            advice=(
                "With dist_sync_on_step=True each call of a metric gathers its state. Call it equally often on every "
                "rank, or leave that option off."
            ),
        ),
        Phase(
            "sync|_sync_dist|gather_all_tensors",
            "syncing a metric",
            advice=(
                "A metric's compute() gathers its state from every rank. Update and compute it on all of them, or "
                "create it with sync_on_compute=False for a rank's own value."
            ),
        ),
    ),
)
