"""Access to the models along a stored regularization path."""

import scipy.sparse


def iterate_path_steps(model):
    coef_by_step = scipy.sparse.csr_array(
        (model["path/coef/data"], model["path/coef/indices"], model["path/coef/indptr"]),
        (len(model["path/l1"]), model["coef"].size),
    ).toarray()
    for step, coef in enumerate(coef_by_step):
        step_model = {**model, "coef": coef.reshape(model["coef"].shape), "intercept": model["path/intercept"][step]}
        yield step_model | ({"cutpoints": model["path/cutpoints"][step]} if "cutpoints" in model else {})
