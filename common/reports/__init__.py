"""For people to look at: the HTML report, charts, sheets of a data set, and explanations."""
