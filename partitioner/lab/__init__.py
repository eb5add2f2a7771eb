"""Disposable nested KVM hosts, driven by scenario files."""
