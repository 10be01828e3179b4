"""`regatta.Worker`: a recipe whose loop the job describes, on the session that scripts use."""
