"""The ClassReport artifact, and how a notebook shows it."""

import html

from tfx import types
from tfx.orchestration.experimental.interactive import visualizations

from tfx_balance.artifact import files
from tfx_balance.artifact.layout import REPORT_HTML


class ClassReport(types.Artifact):
    """A folder with `report.json` and `report.html`."""

    # Kubeflow v2 wants a dotted name, and no typed properties.
    TYPE_NAME = "balance.ClassReport"


class ClassReportVisualization(visualizations.ArtifactVisualization):
    ARTIFACT_TYPE = ClassReport

    def display(self, artifact: types.Artifact) -> None:
        from IPython import display

        # A frame keeps the page's styles out of the notebook.
        page = html.escape(files.read(f"{artifact.uri}/{REPORT_HTML}").decode())
        frame = (
            f'<iframe sandbox srcdoc="{page}" title="Class report" width="100%" height="720" frameborder="0">'
        )
        display.display(display.HTML(f"<div>{frame}</iframe></div>"))


visualizations.get_registry().register(ClassReportVisualization)
