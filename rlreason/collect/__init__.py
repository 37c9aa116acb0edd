"""From problems to scored groups: playing episodes, scoring, resampling, and sampling a step ahead."""
