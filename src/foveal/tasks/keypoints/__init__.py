"""`keypoints`: a detector finds each object, and a head marks its points."""
