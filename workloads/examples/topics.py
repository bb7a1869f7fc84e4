"""Find topics in 395 Reuters articles: latent Dirichlet allocation, by collapsed Gibbs sampling.

The text is the sample of the Reuters corpus that the lda package ships.
"""

import argparse

import numpy as np
import scipy.sparse
from scipy.special import gammaln

from rackline import loops
from rackline.worker import report

DOCUMENT_TOPIC_PRIOR = 0.1
TOPIC_WORD_PRIOR = 0.01


def resample_topic(document, word, position, assignments, document_counts, word_counts, totals, seed):
    old_topic = assignments[document, position]
    document_counts[document, old_topic] -= 1
    word_counts[word, old_topic] -= 1
    totals[old_topic] -= 1

    weights = np.empty(len(totals))
    total = 0.0
    for k in range(len(totals)):
        weights[k] = (
            (document_counts[document, k] + DOCUMENT_TOPIC_PRIOR)
            * (word_counts[word, k] + TOPIC_WORD_PRIOR)
            / (totals[k] + len(word_counts) * TOPIC_WORD_PRIOR)
        )
        total += weights[k]
    remaining = total * loops.uniform(seed, document, position)
    new_topic = 0
    while new_topic < len(totals) - 1 and remaining >= weights[new_topic]:
        remaining -= weights[new_topic]
        new_topic += 1

    assignments[document, position] = new_topic
    document_counts[document, new_topic] += 1
    word_counts[word, new_topic] += 1
    totals[new_topic] += 1


def build_token_matrix(counts):
    """Return a sparse matrix with one entry per token, whose value is its position in the document."""
    counts = scipy.sparse.csr_array(counts).tocoo()
    documents, words = (np.repeat(indices, counts.data) for indices in counts.coords)
    positions = np.arange(len(documents)) - np.searchsorted(documents, documents)
    return scipy.sparse.coo_array((positions, (documents, words)), counts.shape)


def create_model(tokens, topics, seed=0):
    assigned = np.random.default_rng(seed).integers(topics, size=tokens.nnz)
    assignments = np.zeros((tokens.shape[0], tokens.data.max() + 1), np.int32)
    assignments[tokens.row, tokens.data] = assigned
    document_counts, word_counts = (np.zeros((length, topics), np.int32) for length in tokens.shape)
    np.add.at(document_counts, (tokens.row, assigned), 1)
    np.add.at(word_counts, (tokens.col, assigned), 1)
    # Every token updates the totals, which would serialize the loop. They are large, so stale values are
    # accurate enough.
    totals = loops.WriteBuffer(word_counts.sum(0, dtype=np.int32))
    return {
        "assignments": assignments,
        "document_counts": document_counts,
        "word_counts": word_counts,
        "totals": totals,
    }


def compute_log_likelihood(model):
    """Return the joint log-likelihood of the words and their topic assignments."""

    def compute_dirichlet_term(counts, prior):
        mass = prior * counts.shape[1]
        return (gammaln(counts + prior) - gammaln(prior)).sum() - (
            gammaln(counts.sum(1) + mass) - gammaln(mass)
        ).sum()

    return compute_dirichlet_term(model["document_counts"], DOCUMENT_TOPIC_PRIOR) + compute_dirichlet_term(
        model["word_counts"].T, TOPIC_WORD_PRIOR
    )


def main():
    import lda.datasets

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=300)
    parser.add_argument("--topics", type=int, default=20)
    options = parser.parse_args()
    is_first_rank = loops.workers().rank == 0

    tokens = build_token_matrix(lda.datasets.load_reuters())
    model = create_model(tokens, options.topics)
    train_pass = loops.parallel_for(over=tokens, fastmath=True)(resample_topic)
    train_pass.explain(**model, seed=0)
    for pass_number in range(1, options.passes + 1):
        train_pass(**model, seed=pass_number)
        if is_first_rank and (pass_number % 10 == 0 or pass_number == options.passes):
            score = compute_log_likelihood(model)
            report(loss=-score / tokens.nnz, step=pass_number)
            print(f"pass {pass_number}: log-likelihood {score:.0f}", flush=True)
    if is_first_rank:
        vocabulary = np.array(lda.datasets.load_reuters_vocab())
        for topic, counts in enumerate(model["word_counts"].T):
            print(f"topic {topic}:", *vocabulary[np.argsort(-counts)[:8]])


if __name__ == "__main__":
    main()
