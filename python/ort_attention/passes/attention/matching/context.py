"""What the matchers of one graph share."""

from __future__ import annotations

from ort_attention.analysis.survey import Survey
from ort_attention.analysis.views import Frame
from ort_attention.graph.builder import Builder
from ort_attention.passes.attention.matching.fingerprints import Fingerprints


class Context:
    def __init__(self, survey: Survey, build: Builder) -> None:
        self.survey = survey
        # Matchers spell out with it what an attribute or a special node implies. Whatever goes unused is removed.
        self.build = build
        self.frame = Frame(survey)
        self.fingerprints = Fingerprints(survey)
