"""What a sampler reports of its work."""

from dataclasses import dataclass

from bhmopt.storage import stored


@stored(
    "Diagnostics",
    "sampler effective_draws modes evaluations failed_evaluations chains pareto_k r_hat divergences "
    "hyperparameter_sets hyperparameter_draws",
)
@dataclass(frozen=True)
class Diagnostics:
    """How a posterior was sampled, and the checks that it passed."""

    #: "importance", "chains" or "nuts". Files from earlier releases may name others.
    sampler: str
    #: How many independent draws would estimate a mean as well.
    effective_draws: float
    #: How many peaks of the posterior the sampler started from. A flat ridge may count as several.
    modes: int = 1
    #: How often the glass box was evaluated on the data, and how often it gave no finite value.
    evaluations: int = 0
    failed_evaluations: int = 0
    chains: int = 1
    pareto_k: float | None = None
    r_hat: float | None = None
    divergences: int | None = None
    #: How many sets of hyperparameters the draws share, and their effective draws if they were sampled.
    hyperparameter_sets: int | None = None
    hyperparameter_draws: float | None = None

    def __str__(self) -> str:
        check = f"R̂ {self.r_hat:.3f}" if self.pareto_k is None else f"Pareto k {self.pareto_k:.2f}"
        text = f"Sampler: {self.sampler}, {self.effective_draws:,.0f} effective draws, {check}"
        if self.hyperparameter_sets:
            text += f". Sets of hyperparameters: {self.hyperparameter_sets:,}"
        if self.failed_evaluations:
            text += (
                f". The glass box had no value for {self.failed_evaluations:,} of {self.evaluations:,} "
                "proposed parameter sets, which the posterior excludes"
            )
        return text
