"""`manylora check`: does an adapter apply, and give what PEFT gives?"""
