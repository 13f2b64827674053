"""The budget: what things cost, the plan, the ledger, and the governor that resizes pools."""
