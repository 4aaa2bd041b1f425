"""The default rules, a file for each subject. Each returns values and edits nothing; `plan.resolve` calls them."""
