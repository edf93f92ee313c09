"""A svdstack blend as an MLflow model. This file is copied into each one, and MLflow runs it."""

from typing import Any

import mlflow.models
import pandas as pd
from mlflow.pyfunc.model import PythonModel, PythonModelContext

import svdstack


class BlendModel(PythonModel):
    def load_context(self, context: PythonModelContext) -> None:
        self.blend = svdstack.load(context.artifacts["blend"])

    def predict(self, context: Any, model_input: pd.DataFrame, params: Any = None) -> Any:
        """MLflow passes the signature's columns, and no others."""
        if self.blend.submits != "list":
            return self.blend.predict(model_input)
        if params["history"]:
            return self.blend.recommend(n=params["n"], history=model_input)
        return self.blend.recommend(model_input.iloc[:, 0], params["n"], fallback=True)


mlflow.models.set_model(BlendModel())
