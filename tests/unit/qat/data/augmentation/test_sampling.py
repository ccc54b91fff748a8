import pytest
import torch
from scipy import stats

from qat.data.augmentation.sampling import StratifiedSample, sample_symmetric_beta


@pytest.mark.parametrize("row_count", [1, 2, 7])
def test_each_row_is_selected_with_the_interval_length(row_count):
    torch.manual_seed(0)
    batches = torch.zeros(1000, row_count, 1, 1, 1)
    for batch in batches:
        sample = StratifiedSample(row_count, batch.device)
        sample.select(0.25, 0.6).apply(batch, lambda rows: rows.add_(1))
        assert torch.equal(batch.flatten() == 1, (sample.values >= 0.25) & (sample.values < 0.6))
    assert batches.mean(0).flatten().tolist() == pytest.approx([0.35] * row_count, abs=0.05)


def test_operation_runs_only_on_candidate_rows():
    assert len(StratifiedSample(100, torch.device("cpu")).select(0.255, 0.305).indices) == 6


@pytest.mark.parametrize("alpha", [0.2, 1.0])
def test_symmetric_beta_matches_scipy(alpha):
    torch.manual_seed(0)
    values, thresholds = sample_symmetric_beta(torch.empty(50_000), alpha), torch.linspace(0.001, 0.999, 21)
    fractions = (values[:, None] < thresholds).float().mean(0)
    assert fractions.tolist() == pytest.approx(stats.beta.cdf(thresholds.numpy(), alpha, alpha), abs=0.01)
