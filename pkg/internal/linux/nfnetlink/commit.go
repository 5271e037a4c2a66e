package nfnetlink

type transaction struct {
	messages []Message
	applied  bool
}

// Together runs jobs that do not depend on each other, and makes one transaction of their
// first commits. To that end a job's Commit runs the later jobs before it returns.
func (c *Conn) Together(jobs ...func()) {
	c.jobs = jobs
	c.runJobs()
}

func (c *Conn) runJobs() {
	for len(c.jobs) > 0 {
		job := c.jobs[0]
		c.jobs = c.jobs[1:]
		job()
	}
}

// Commit applies all of some nf_tables messages, or none. It never fails for another job's fault.
func (c *Conn) Commit(messages []Message) error {
	own := &transaction{messages: messages}
	c.waiting = append(c.waiting, own)
	c.runJobs()
	c.commitWaiting()
	if own.applied {
		return nil
	}
	return c.transact(messages)
}

// commitWaiting leaves each to try alone if the kernel refuses the whole.
func (c *Conn) commitWaiting() {
	waiting := c.waiting
	c.waiting = nil
	if len(waiting) < 2 {
		return
	}
	var all []Message
	for _, t := range waiting {
		all = append(all, t.messages...)
	}
	applied := c.transact(all) == nil
	for _, t := range waiting {
		t.applied = applied
	}
}
