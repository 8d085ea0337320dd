"""Times a model before and after fusing, or our CPU operators beside their peers, once the answers were checked."""
