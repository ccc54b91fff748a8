"""`qat audit`: finds the mislabeled images and the outliers of a dataset, from the features of a frozen network."""
